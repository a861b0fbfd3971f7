#include "train/run.h"

#include <algorithm>

#include "comm/collectives.h"
#include "core/error.h"
#include "train/agreement.h"
#include "train/announce.h"
#include "train/defaults.h"
#include "train/exported_model.h"
#include "train/planning/forecast.h"
#include "train/trace.h"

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

Origin open_origin(const Options& options, const std::optional<Checkpoint>& start,
                   const Notify& notify) {
  if (start) {
    notify(fmt::format("starting from {}", start->folder.string()));
    return {ModelSource::open_folder(start->folder), true, {{"from", location_of(options.from)}}};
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
  source.config.mtp_depth = options.mtp_depth;
  Index& positions = source.config.max_positions;
  positions = source.is_preset ? options.seq_len : std::max(positions, options.seq_len);
  if (source.tokenizer.kind() == TokenizerFiles::Kind::none && data.corpus().first_text_file()) {
    source.tokenizer.add_byte_tokenizer();
  }
}

// Reads and checks all the input. `start` is the checkpoint that `from` names, if that is needed.
Run prepare(const Settings& settings, Options options, const RunFolder& folder,
            const std::optional<Checkpoint>& start, const Notify& notify) {
  const auto& resumed = folder.resumed();
  Origin origin = resumed ? reopen_origin(options, *folder.record(), *resumed)
                          : open_origin(options, start, notify);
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
  if (!options.trace.empty()) options.trace = Trace::file_for(options.trace, folder.path());
  return {nullptr,
          options,
          record,
          std::move(origin.source),
          std::move(data),
          resumed ? resumed->position : RunPosition{},
          {}};
}

void load_state(const Run& run, const std::optional<Checkpoint>& resumed) {
  Engine& engine = *run.engine;
  run.source.fill_masters(engine.context(), engine.parameters(), run.options.seed);
  if (resumed) {
    resumed->load_into(engine);
  } else {
    engine.optimizer().reset(engine.context());
  }
}

}  // namespace

Run Run::open(const Settings& settings, const Notify& notify, Communicator& comm) {
  const auto parse = [&](const Settings& all) {
    return made_together(comm, "reading settings", [&] {
      Options options = parse_options(all);
      comm.set_timeout(options.comm_timeout);
      default_out(options);
      return options;
    });
  };
  Options options = parse(settings);
  Resources resources = Resources::of(options, comm);
  require_same_settings(comm, options);
  auto folder = std::make_unique<RunFolder>(options.out, notify, comm);
  const std::optional<RunRecord> earlier = folder->record();
  options = parse(earlier ? earlier->with_its_defaults(settings) : settings);
  std::optional<Checkpoint> start;
  if (!folder->resumed() && !options.from.empty())
    start = Checkpoint::find(options.from, notify, comm);

  Run run = made_together(comm, "reading the input",
                          [&] { return prepare(settings, options, *folder, start, notify); });
  run.folder = std::move(folder);
  require_same_facts(comm, run.record.fingerprints);
  resources.data_bytes = run.data.bytes_held();
  run.resources = resources;

  std::vector<RunRecord::Change> changes;
  const auto plan = made_together(comm, "planning", [&] {
    auto chosen = plan_run(run.options, run.source.config, Purpose::train, resources);
    run.record.values["mesh.data"] = std::to_string(chosen->layout().mesh.size(Axis::data));
    if (earlier)
      changes = run.record.continue_from(*earlier, run.position.step, run.folder->path());
    require(run.options.steps >= run.position.step,
            "steps is {}, but the run in {} has taken {}; raise steps, or choose another out",
            run.options.steps, run.options.out, run.position.step);
    const std::string misfit = explain_misfit(*chosen, run.options, resources);
    require(misfit.empty(), "{}", misfit);
    forecast(*chosen);  // It checks the schedules.
    return chosen;
  });
  together(comm, "loading", [&] {
    run.engine = RunPlan::make_engine(plan, comm, resources.memory_limit);
    load_state(run, run.folder->resumed());
  });
  run.engine->adopt_masters();
  run.worst_case_bytes = plan->worst_case_bytes();

  on_leader(comm, "starting", [&] {
    run.folder->begin(run.record, run.position.step);
    announce(run, *plan, notify);
    if (earlier) announce_resume(run, changes, notify);
  });
  run.source.weights.reset();  // Closes files that may be in a checkpoint that is later removed.
  return run;
}

void Run::save_checkpoint() const {
  on_leader(engine->comm(), "saving", [&] { folder->metrics().sync(); });
  folder->checkpoints().save(record, position, source, *engine, options.keep_checkpoints);
}

void Run::export_model() const {
  turnout::export_model(engine->comm(), folder->model(), source, engine->parameters(),
                        position.step, options.save_dtype);
}

}  // namespace turnout
