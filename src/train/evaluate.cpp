#include <cmath>

#include "core/error.h"
#include "train/defaults.h"
#include "train/inference.h"
#include "train/objective.h"
#include "train/run_record.h"

namespace turnout {
namespace {

std::optional<RunRecord> record_in(const Path& folder) {
  if (!std::filesystem::exists(folder / RunRecord::kFile)) return std::nullopt;
  return RunRecord::read(folder / RunRecord::kFile);
}

// With the settings of a training command, what that command left; otherwise the model named.
Path path_to_score(const Settings& settings, Options options) {
  const std::string key = options.from.empty() ? "model" : "from";
  std::string named = options.from.empty() ? options.model : options.from;
  if (options.out.empty()) {
    if (options.data.empty() || (settings.contains(key) && std::filesystem::is_directory(named))) {
      return named;
    }
    default_out(options);
  }
  if (!settings.contains(key)) {
    require(std::filesystem::is_directory(options.out),
            "out: there is no run in {}; give a run's folder as out, or trained weights as model",
            options.out);
    return options.out;
  }
  auto record = record_in(options.out);
  return record && record->values[key] == named ? options.out : named;
}

// From the run that left this folder, if one did. A capacity makes the loss depend on both.
void take_sizes_of_run(const Path& folder, Options& options) {
  const Path exact = std::filesystem::canonical(folder);
  auto record = record_in(exact);
  if (!record && exact.filename() == "model") record = record_in(exact.parent_path());
  if (!record) return;
  const Options run = parse_options(
      {{"seq_len", record->values["seq_len"]}, {"microbatch", record->values["microbatch"]}},
      folder.string() + ": ");
  if (options.seq_len == kUnset) options.seq_len = run.seq_len;
  if (options.microbatch == kUnset && options.seq_len == run.seq_len)
    options.microbatch = run.microbatch;
}

}  // namespace

Evaluation evaluate(const Settings& settings) {
  Options options = parse_options(settings);
  require(!options.data.empty() || !options.val_data.empty(),
          "data is not set; name what to score, as in --data some.txt");
  const Path folder = trained_model_folder(path_to_score(settings, options));
  ModelSource source = ModelSource::open_folder(folder);
  source.set_router(options.router, false);
  take_sizes_of_run(folder, options);
  default_sizes(options, source.config);

  const auto score_range = [&](const SequenceRange& range) {
    const EngineOptions shape{Purpose::score, options.precision, static_cast<int>(options.threads),
                              options.seq_len};
    const auto engine = load_engine(source, shape, options.microbatch, options.memory_limit);
    const Losses losses = score(*engine, range, options.microbatch, [] { return false; }).value();
    if (!std::isfinite(losses.cross_entropy)) {
      throw std::runtime_error(folder.string() + ": the loss is not finite; its weights overflow");
    }
    require(losses.targets > 0, "the data has no token to predict; give longer files");
    return Evaluation{losses.cross_entropy, losses.targets, folder};
  };
  if (options.val_fraction > 0) {
    options.batch = 0;  // Nothing is trained, so nothing need be left to train on.
    const Dataset data(options, source);
    return score_range(data.validation());
  }
  const bool has_validation = !options.val_data.empty();
  const Corpus corpus =
      open_corpus(has_validation ? options.val_data : options.data,
                  has_validation ? "val_data" : "data", source, options.seq_len, true);
  return score_range({&corpus, 0, corpus.sequences()});
}

}  // namespace turnout
