#include <cmath>

#include "comm/collectives.h"
#include "core/error.h"
#include "data/selection.h"
#include "io/text.h"
#include "run/rank_consistency.h"
#include "run/scored_run.h"
#include "run/trained_model.h"
#include "settings/resolve.h"
#include "train/objectives/causal_lm.h"
#include "train/run.h"

namespace turnout {
namespace {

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

struct ScoredData {
  std::shared_ptr<TokenCache> cache;
  Sequences sequences;
  std::string fingerprint;
};

ScoredData open_scored(const ScoringTarget& target, Options& options, ModelSource& source,
                       const Notify& notify) {
  Preparation preparation(source, options, notify);
  if (!target.splits_data) {
    const bool has_validation = !options.val_data.empty();
    const char* setting = has_validation ? "val_data" : "data";
    if (has_validation && !options.data.empty()) notify("scoring val_data, and not data");
    const Corpus corpus = open_for_scoring(
        preparation,
        select_for_scoring(has_validation ? options.val_data : options.data, setting, notify),
        options, setting, notify);
    return {preparation.cache(), Sequences::of(corpus), corpus.fingerprint().text()};
  }
  const Dataset data(options, preparation, notify);
  const std::string fingerprint = data.fingerprint();
  require(!target.holder || data.validation_corpus() ||
              matches_fingerprint(target.holder->fingerprints.at("data"), fingerprint),
          "data: it no longer gives the tokens that the run in {} read, so what that held out is "
          "not known; restore it, or name other data",
          options.out);
  require(data.validation().count > 0, "data: it is too little to hold any out; name other data");
  notify("scoring only what is held out of data");
  return {preparation.cache(), data.validation(), fingerprint};
}

}  // namespace

Evaluation evaluate(const Settings& settings, const Notify& notify, Communicator& comm) {
  const Notify say = [&](std::string_view message) {
    if (notify && comm.leads()) notify(message);
  };
  Options options;
  const ScoringTarget target = collectively(comm, "reading settings", [&] {
    options = scoring_options(settings, comm.ranks());
    comm.set_timeout(options.comm_timeout);
    return find_scoring_target(settings, options);
  });
  require_same_settings(comm, options);
  const Path folder = trained_model_folder(target.path, comm);
  ModelSource source = collectively(comm, "reading the model", [&] {
    ModelSource opened = open_trained(folder);
    opened.set_router(options.router, false);
    opened.config.mtp_depth = options.mtp_depth;
    take_settings_of_run(folder, options);
    // Only max_len itself cuts what is scored.
    const Index max_len = options.max_len;
    default_seq_len(options, opened.config);
    options.max_len = max_len;
    return opened;
  });
  const ScoredData data =
      collectively(comm, "reading data", [&] { return open_scored(target, options, source, say); });
  default_sizes(options, source.config);
  if (comm.ranks() > 1) {
    const std::string model =
        collectively(comm, "reading the model", [&] { return source.fingerprint(); });
    require_same_facts(comm, {{"model", model}, {"data", data.fingerprint}});
  }
  const auto engine = load_engine(source, options, Purpose::score, comm, say);
  const auto losses = score(*engine, data.sequences, options.microbatch, [] { return false; });
  const Index needed = engine->refused_bytes();
  return collectively(comm, "scoring", [&] {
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
