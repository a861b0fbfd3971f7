#include <cmath>

#include "core/error.h"
#include "train/defaults.h"
#include "train/inference.h"
#include "train/objective.h"
#include "train/run_record.h"

namespace turnout {

Evaluation evaluate(const Settings& settings) {
  Options options = parse_options(settings);
  require(!options.data.empty() || !options.val_data.empty(),
          "data is not set; name what to score, as in --data some.txt");
  // With the settings of a training command, this scores what that command left.
  const bool names_weights =
      settings.contains("model") && std::filesystem::is_directory(options.model);
  if (options.out.empty() && !names_weights) {
    if (!options.data.empty()) default_out(options);
    require(std::filesystem::is_directory(options.out),
            "model: '{}' is not a folder of trained weights; give one as model, or a run's as out",
            options.model);
  }
  const Path folder = trained_model_folder(options.out.empty() ? options.model : options.out);
  const ModelSource source = ModelSource::open_folder(folder);
  if (const Path record = folder.parent_path() / "run.json";
      options.seq_len == kUnset && std::filesystem::exists(record)) {
    options.seq_len = parse_options({{"seq_len", RunRecord::read(record).values["seq_len"]}},
                                    record.string() + ": ")
                          .seq_len;
  }
  default_sizes(options, source.config);

  const auto score_range = [&](const SequenceRange& range) {
    const EngineOptions shape{Purpose::score, options.precision, static_cast<int>(options.threads),
                              options.seq_len};
    const auto engine = load_engine(source, shape, options.microbatch, options.memory_limit);
    const Losses losses = score(*engine, range, options.microbatch);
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
