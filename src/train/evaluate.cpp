#include <algorithm>
#include <cmath>

#include "comm/collectives.h"
#include "core/error.h"
#include "io/text.h"
#include "train/agreement.h"
#include "train/defaults.h"
#include "train/inference.h"
#include "train/objective.h"
#include "train/run.h"

namespace turnout {
namespace {

std::optional<RunRecord> record_in(const Path& folder) {
  if (!std::filesystem::exists(folder / RunRecord::kFile)) return std::nullopt;
  return RunRecord::read(folder / RunRecord::kFile);
}

Options recorded(const RunRecord& record, std::initializer_list<const char*> names) {
  Settings taken;
  for (const char* name : names) {
    if (record.values.contains(name)) taken.emplace(name, record.values.at(name));
  }
  return parse_options(taken, std::string(RunRecord::kFile) + ": ");
}

bool is_same_data(const RunRecord& record, const Options& options) {
  return recorded(record, {"data"}).data == options.data;
}

bool is_training_command(const Settings& settings) {
  return std::ranges::any_of(settings, [](const auto& setting) {
    return implies_training(canonical_name(setting.first));
  });
}

bool is_same_model(const std::string& first, const std::string& second) {
  std::error_code absent;
  return first == second || std::filesystem::equivalent(first, second, absent);
}

// With the settings of a training command, what that command left, on what it held out; otherwise
// the model named.
Path path_to_score(const Settings& settings, Options& options, const Notify& notify) {
  const std::string key = options.start_setting();
  std::string named = options.start();
  const bool names_weights =
      settings.contains(key) && (std::filesystem::is_directory(named) || is_hub_id(named));
  if (options.out.empty() &&
      (options.data.empty() || (names_weights && !is_training_command(settings)))) {
    return named;
  }
  if (options.out.empty()) default_out(options);
  if (!settings.contains(key)) {
    require(std::filesystem::is_directory(options.out),
            "out: there is no run in {}; give a run's folder as out, or trained weights as model",
            options.out);
    return options.out;
  }
  auto record = record_in(options.out);
  if (!record || !is_same_model(record->values[key], named)) {
    if (names_weights)
      notify(fmt::format("warning: {} has no run that began from {}, so that itself is scored",
                         options.out, named));
    return named;
  }
  if (options.val_fraction == kUnset && options.val_data.empty() && is_same_data(*record, options))
    options.val_fraction = recorded(*record, {"val_fraction"}).val_fraction;
  return options.out;
}

// From the run that left this folder, if one did. A capacity makes the loss depend on both sizes.
void take_settings_of_run(const Path& folder, Options& options) {
  const Path exact = std::filesystem::weakly_canonical(folder);
  auto record = record_in(exact);
  const bool is_result =
      exact.filename() == result_name(false) || exact.filename() == result_name(true);
  if (!record && is_result) record = record_in(exact.parent_path());
  if (!record) return;
  const Options run = recorded(*record, {"seq_len", "microbatch", "chat_date", "columns"});
  if (options.columns.empty() && is_same_data(*record, options)) options.columns = run.columns;
  if (options.seq_len == kUnset) options.seq_len = run.seq_len;
  if (options.microbatch == kUnset && options.seq_len == run.seq_len)
    options.microbatch = run.microbatch;
  if (options.chat_date.empty()) options.chat_date = run.chat_date;
}

// One process has no use for a training command's layout. Prediction layers are not scored, and are
// loaded only for a [sharding] table that may name them.
Options scoring_options(const Settings& settings, Index ranks) {
  Options options = parse_options(settings);
  require(!options.data.empty() || !options.val_data.empty(),
          "data is not set; name what to score, as in --data some.txt");
  if (ranks == 1 || options.sharding.empty()) options.mtp_depth = 0;
  if (ranks > 1) return options;
  options.mesh = {};
  options.sharding.clear();
  options.pipeline_chunks = 1;
  options.pipeline_layers.clear();
  return options;
}

// The data that is scored.
class Scored {
 public:
  Scored(Options options, ModelSource& source, const Notify& notify) {
    if (may_hold_out(options)) {
      if (split_.emplace(options, source, notify).validation().count() > 0) return;
      split_.reset();
    }
    const bool has_validation = !options.val_data.empty();
    Preparation preparation(source, options, notify);
    whole_ = open_corpus(preparation, has_validation ? options.val_data : options.data,
                         has_validation ? "val_data" : "data", options.seq_len, true, notify);
  }

  Sequences sequences() const {
    return split_ ? split_->validation() : Sequences{{{&*whole_, 0, whole_->sequences()}}};
  }
  std::string fingerprint() const { return split_ ? split_->fingerprint() : whole_->fingerprint(); }

 private:
  std::optional<Dataset> split_;
  std::optional<Corpus> whole_;
};

}  // namespace

Evaluation evaluate(const Settings& settings, const Notify& notify, Communicator& comm) {
  const Notify say = [&](std::string_view message) {
    if (notify && comm.leads()) notify(message);
  };
  Options options;
  const Path named = made_together(comm, "reading settings", [&] {
    options = scoring_options(settings, comm.ranks());
    comm.set_timeout(options.comm_timeout);
    return path_to_score(settings, options, say);
  });
  require_same_settings(comm, options);
  const Path folder = trained_model_folder(named, comm);
  ModelSource source = made_together(comm, "reading the model", [&] {
    ModelSource opened = open_trained(folder);
    opened.set_router(options.router, false);
    opened.config.mtp_depth = options.mtp_depth;
    take_settings_of_run(folder, options);
    default_sizes(options, opened.config);
    return opened;
  });
  const Scored data =
      made_together(comm, "reading data", [&] { return Scored(options, source, say); });
  require_same_facts(comm, {{"model", source.fingerprint()}, {"data", data.fingerprint()}});
  const auto engine = load_engine(source, options, Purpose::score, comm, say);
  const auto losses = score(*engine, data.sequences(), options.microbatch, [] { return false; });
  const Index needed = engine->refused_bytes();
  return made_together(comm, "scoring", [&] {
    require(needed == 0,
            "routing needs at least {} on a rank; raise memory_limit, or lower microbatch",
            format_bytes(needed));
    if (!std::isfinite(losses->cross_entropy)) {
      throw std::runtime_error(folder.string() + ": the loss is not finite; its weights overflow");
    }
    require(losses->targets > 0, "the data has no token to predict; give longer files");
    return Evaluation{losses->cross_entropy, losses->targets, folder};
  });
}

Evaluation evaluate(const Settings& settings,
                    const std::function<void(std::string_view)>& on_message) {
  Evaluation result;
  const std::thread::id caller = std::this_thread::get_id();
  on_run_ranks(settings, Purpose::score, [&](Communicator& comm) {
    Evaluation own = evaluate(settings, on_message, comm);
    if (std::this_thread::get_id() == caller) result = std::move(own);
  });
  return result;
}

}  // namespace turnout
