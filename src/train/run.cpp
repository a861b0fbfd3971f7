#include "train/run.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "io/text.h"
#include "train/defaults.h"
#include "train/exported_model.h"
#include "train/memory_plan.h"

namespace turnout {
namespace {

struct Origin {
  ModelSource source;
  bool is_trained;  // Whether the run began with weights.
  std::map<std::string, std::string> fingerprints;
};

std::string location_of(const std::string& path) {
  return (std::filesystem::weakly_canonical(std::filesystem::absolute(path)) / "")
      .lexically_normal();
}

Origin open_origin(const Options& options, const Notify& notify) {
  if (!options.from.empty()) {
    const Path folder = Checkpoint::find(options.from, notify).folder;
    notify(fmt::format("starting from {}", folder.string()));
    return {ModelSource::open_folder(folder), true, {{"from", location_of(options.from)}}};
  }
  ModelSource source = ModelSource::open(options.model);
  const bool is_trained = source.weights.has_value();
  const std::string fingerprint = source.is_preset ? options.model : source.fingerprint();
  return {std::move(source), is_trained, {{"model", fingerprint}}};
}

// The checkpoint holds the whole model, so what the run began with need not exist any more.
Origin reopen_origin(const Options& options, const RunRecord& earlier, const Checkpoint& resumed) {
  Origin origin{ModelSource::open_folder(resumed.folder), earlier.began_trained, {}};
  const std::string key = options.from.empty() ? "model" : "from";
  const std::string& name = options.from.empty() ? options.model : options.from;
  const bool is_named_alike = earlier.values.contains(key) && earlier.values.at(key) == name &&
                              earlier.fingerprints.contains(key);
  if (is_named_alike && (key == "from" || !std::filesystem::exists(name))) {
    origin.fingerprints[key] = earlier.fingerprints.at(key);
  } else if (key == "from") {
    origin.fingerprints[key] = location_of(name);
  } else {
    origin.fingerprints[key] = is_preset(name) ? name : ModelSource::open(name).fingerprint();
  }
  return origin;
}

// Makes the saved model describe how it was trained.
void adapt_source(ModelSource& source, Options& options, const Dataset& data) {
  source.set_router(options.router, options.bias_rate > 0);
  options.router = source.config.router.settings;  // What is inherited is recorded as a default.
  Index& positions = source.config.max_positions;
  positions = source.is_preset ? options.seq_len : std::max(positions, options.seq_len);
  if (source.tokenizer.kind() == TokenizerFiles::Kind::none && data.corpus().first_text_file()) {
    source.tokenizer.add_byte_tokenizer();
  }
}

void load_state(const Run& run, const std::optional<Checkpoint>& resumed) {
  Engine& engine = *run.engine;
  if (run.source.weights) {
    run.source.load_weights(engine.parameters());
  } else {
    engine.parameters().initialize(engine.context(), run.options.seed,
                                   static_cast<float>(run.source.config.initializer_range));
  }
  engine.parameters().round_masters(engine.context());
  if (resumed) {
    resumed->load_into(engine);
  } else {
    engine.optimizer().reset(engine.context());
  }
}

void announce(const Run& run, const MemoryUse& plan, const Notify& notify) {
  const ModelConfig& config = run.source.config;
  const Options& options = run.options;
  const Context& context = run.engine->context();
  notify(fmt::format("model: {:.4g}M parameters, {} layers, top-{} of {} experts, {} in memory",
                     1e-6 * static_cast<double>(run.engine->parameters().count()), config.layers,
                     config.top_k, config.experts, format_bytes(plan.total())));
  if (!options.router.empty() || config.router.options.has_bias) {
    std::string line = "router:";
    for (const auto& [name, value] : options.router) line += fmt::format(" {}={}", name, value);
    if (config.router.options.has_bias) line += fmt::format(" bias_rate={}", options.bias_rate);
    notify(line);
  }
  notify(fmt::format("data: {} tokens; {} steps of {} x {} are {:.3g} epochs",
                     run.data.corpus().tokens(), options.steps, options.batch, options.seq_len,
                     static_cast<double>(options.steps) * static_cast<double>(options.batch) /
                         static_cast<double>(run.data.training_sequences())));
  notify(fmt::format("out: {}; {} on {} with {} threads", options.out, name_of(options.precision),
                     context.instruction_set(), context.threads()));
}

void warn_of_router(const Run& run, const Notify& notify) {
  const RouterConfig& router = run.source.config.router;
  if (router.options.has_constant_weights()) {
    notify(
        "warning: with one expert a token and norm_topk_prob, every route weight is 1, so the "
        "language loss cannot train the router; set router.normalize to false");
  }
  const bool drops = !std::isinf(router.options.training.capacity_factor);
  const bool drops_later = !std::isinf(router.options.evaluation.capacity_factor);
  for (const char* name : {"drop_policy", "min_capacity", "normalize_after_drop"}) {
    if (drops || drops_later || !run.options.router.contains(name)) continue;
    notify(fmt::format("warning: router.{} does nothing, because no route is ever dropped", name));
  }
  if (run.options.router.contains("normalize_after_drop") && !router.options.training.normalize) {
    notify("warning: router.normalize_after_drop does nothing without router.normalize");
  }
  const std::vector<std::string> foreign = router.foreign_settings();
  if (foreign.empty()) return;
  notify(fmt::format(
      "warning: Qwen3-MoE in transformers cannot express {}, so only turnout will load the saved "
      "model{}",
      fmt::join(foreign, ", "),
      foreign.size() == 1 && drops_later
          ? "; with router.eval_capacity_factor=inf, routes are dropped only in training and "
            "transformers loads it"
          : ""));
}

void warn_of_oddities(const Run& run, const Notify& notify) {
  if (const auto& validation = run.data.validation_corpus()) {
    if (const TokenFile* both = run.data.corpus().first_file_shared_with(*validation)) {
      notify(fmt::format("warning: {} is in both data and val_data", both->path().string()));
    }
  }
  if (run.options.optimizer.warmup > run.options.steps) {
    notify("warning: optimizer.warmup is longer than the run, which never reaches optimizer.lr");
  }
  warn_of_router(run, notify);
}

void report_changes(const std::vector<RunRecord::Change>& changes, const Run& run,
                    const Notify& notify) {
  notify(fmt::format("resuming after step {}", run.position.step));
  for (const RunRecord::Change& change : changes) {
    notify(fmt::format("{} changes from {} to {}", change.setting, change.from, change.to));
  }
  if (!changes.empty() && run.position.decay < 1) {
    notify(
        fmt::format("the learning rate has decayed to {:.3g} of optimizer.lr and will not rise; "
                    "to warm up again, start a new run with 'from'",
                    run.position.decay));
  }
}

}  // namespace

Run Run::open(const Settings& settings, const Notify& notify) {
  Options options = parse_options(settings);
  default_out(options);
  auto folder = std::make_unique<RunFolder>(options.out, notify);
  const std::optional<RunRecord> earlier = folder->record();
  const std::optional<Checkpoint> resumed = folder->resumed();
  if (earlier) {
    options = parse_options(earlier->with_its_defaults(settings));
    default_out(options);
  }

  Origin origin = earlier && resumed ? reopen_origin(options, *earlier, *resumed)
                                     : open_origin(options, notify);
  default_sizes(options, origin.source.config);
  Dataset data(options, origin.source);
  default_training(options, origin.source.config, origin.is_trained, data.training_sequences());
  adapt_source(origin.source, options, data);

  RunRecord record = RunRecord::describe(settings, options);
  record.began_trained = origin.is_trained;
  record.fingerprints = origin.fingerprints;
  record.fingerprints["data"] = data.corpus().fingerprint();
  if (const auto& corpus = data.validation_corpus()) {
    record.fingerprints["val_data"] = corpus->fingerprint();
  }
  const RunPosition position = resumed ? resumed->position : RunPosition{};
  std::vector<RunRecord::Change> changes;
  if (earlier) changes = record.continue_from(*earlier, position.step, folder->path());
  require(options.steps >= position.step,
          "steps is {}, but the run in {} has taken {}; raise steps, or choose another out",
          options.steps, options.out, position.step);
  require_whole_microbatches(options);

  const EngineOptions shape{Purpose::train, options.precision, static_cast<int>(options.threads),
                            options.seq_len, options.remat};
  const MemoryUse plan = plan_memory(origin.source.config, shape, options.microbatch);
  require_fit(plan, options.memory_limit);
  auto engine = std::make_unique<Engine>(origin.source.config, shape, Device::cpu, plan);
  Run run{std::move(folder), options,  record,           std::move(origin.source),
          std::move(data),   position, std::move(engine)};
  load_state(run, resumed);
  run.source.weights.reset();  // Closes files that may be in a checkpoint that is later removed.

  run.folder->begin(record, position.step);
  announce(run, plan, notify);
  warn_of_oddities(run, notify);
  if (earlier) report_changes(changes, run, notify);
  return run;
}

void Run::save_checkpoint() const {
  folder->metrics().sync();
  folder->checkpoints().save(record, position, source, *engine, options.keep_checkpoints);
}

void Run::export_model() const {
  turnout::export_model(folder->model(), source, engine->parameters(), position.step,
                        options.save_dtype);
}

}  // namespace turnout
