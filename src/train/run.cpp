#include "train/run.h"

#include <algorithm>

#include "comm/collectives.h"
#include "core/error.h"
#include "data/selection.h"
#include "io/atomic.h"
#include "io/text.h"
#include "planner/devices.h"
#include "planner/forecast.h"
#include "run/exported_model.h"
#include "run/metrics/trace.h"
#include "run/rank_consistency.h"
#include "settings/resolve.h"
#include "train/model_settings.h"
#include "train/run_summary.h"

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
    require(options.lora_rank == 0 || StoredAdapter::exists(start->folder),
            "from: an adapter needs a base that lasts, and checkpoints are removed; give that "
            "run's model folder as model");
    return {ModelSource::open_folder(start->folder), true, {{"from", location_of(options.from)}}};
  }
  ModelSource source = ModelSource::open(options.model);
  const bool is_trained = source.weights.has_value();
  require(is_trained || options.lora_rank == 0,
          "lora.rank is set, but model ({}) has no weights to adapt; give a Hugging Face folder or "
          "id as model",
          options.model);
  const std::string fingerprint = source.is_preset ? options.model : source.fingerprint();
  return {std::move(source), is_trained, {{"model", fingerprint}}};
}

// The checkpoint holds the whole model, so what the run began with need not exist any more. Under
// LoRA it must, but it may have moved.
Origin reopen_origin(const Options& options, const RunRecord& earlier, const Checkpoint& resumed) {
  const std::string key = options.start_setting();
  const std::string& name = options.start();
  const bool is_named_alike = earlier.values.contains(key) && earlier.values.at(key) == name &&
                              earlier.fingerprints.contains(key);
  const auto from_checkpoint = [&](const std::string& fingerprint) {
    return Origin{
        ModelSource::open_folder(resumed.folder), earlier.began_trained, {{key, fingerprint}}};
  };
  if (is_named_alike && (key == "from" || !std::filesystem::exists(name)))
    return from_checkpoint(earlier.fingerprints.at(key));
  if (key == "from") return from_checkpoint(location_of(name));
  if (is_preset(name)) return from_checkpoint(name);
  ModelSource source = ModelSource::open(name);
  const std::string fingerprint = source.fingerprint();
  const bool is_same = earlier.fingerprints.contains(key) &&
                       matches_fingerprint(earlier.fingerprints.at(key), fingerprint);
  if (!is_same || !StoredAdapter::exists(resumed.folder)) return from_checkpoint(fingerprint);
  source.set_adapter(StoredAdapter(resumed.folder));
  return {std::move(source), true, {{key, fingerprint}}};
}

// So that a changed setting is named, rather than what follows from it.
void require_same_tuning(const Settings& settings, const Options& options,
                         const RunFolder& folder) {
  const RunRecord now = RunRecord::describe(settings, options);
  for (const char* name : {"lora.rank", "lora.alpha", "lora.targets", "freeze"}) {
    now.require_same(*folder.record(), name, folder.path());
  }
}

// With no config.json beside it, transformers may take the tokenizer for one of another class.
void fit_tokenizer_to_adapter(ModelSource& source, Tokenizer& tokenizer, const Notify& notify) {
  if (!source.has_lora() || !source.tokenizer.has_own_vocabulary()) return;
  try {
    source.tokenizer.replace(tokenizer.files_for(""));
  } catch (const NoPython&) {
    source.tokenizer.remove_vocabulary();
    notify("without Python the tokenizer is not copied to the adapter; use the base model's");
  }
}

// `start` is the checkpoint that `from` names, if that is needed.
Run read_input(const Settings& settings, Options options, const RunFolder& folder,
               const std::optional<Checkpoint>& start, const Notify& notify, bool leads) {
  const auto& resumed = folder.resumed();
  options.circumstances.is_resumed = resumed.has_value();
  if (folder.record()) options.circumstances.rules = folder.record()->rules;
  if (resumed) require_same_tuning(settings, options, folder);
  Origin origin = resumed ? reopen_origin(options, *folder.record(), *resumed)
                          : open_origin(options, start, notify);
  ModelSource& source = origin.source;
  require(resumed || !source.adapter || options.lora_targets.empty(),
          "lora.targets is set, but the adapter has its own; leave it out");
  apply_model_settings(source, options);
  default_seq_len(options, source.config);
  Preparation preparation(source, options, notify);
  Dataset data(options, preparation, notify);
  data.require_enough(options);
  adapt_untrained_parts(source, options, data);
  if (source.has_lora()) source.identify_base();
  if (leads) fit_tokenizer_to_adapter(source, preparation.tokenizer(), notify);
  if (!options.save_dtype) options.save_dtype = source.result_type();
  default_sizes(options, source.config);
  default_training(options, source.config, origin.is_trained, data.training_sequences(),
                   data.validation().count);
  // The saved model describes how it was trained.
  Index& positions = source.config.max_positions;
  positions = std::max(source.is_preset ? 0 : positions, options.longest_sequence());

  RunRecord record = RunRecord::describe(settings, options);
  record.began_trained = origin.is_trained;
  record.fingerprints = origin.fingerprints;
  record.fingerprints["data"] = data.fingerprint();
  if (const auto& corpus = data.validation_corpus()) {
    record.fingerprints["val_data"] = corpus->fingerprint().text();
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

Index steps_of(const RunRecord& record) {
  const auto steps = record.values.find("steps");
  return steps == record.values.end() ? 0 : parse_options({*steps}, "run.json: ").steps;
}

void require_room_on_disk(const Run& run, const Parameters& parameters) {
  const Index needed = run.disk_bytes(parameters).checkpoint, free = run.folder->free_bytes();
  require(needed <= free || run.position.step == run.options.steps,
          "out: a checkpoint takes {}, but only {} is free at {}; make room, or choose another out",
          format_bytes(needed), format_bytes(free), run.options.out);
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

void saying_what_is_kept(const Run& run, FunctionRef<void()> write) {
  Communicator& comm = run.engine->comm();
  try {
    write();
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {  // Its type may differ from rank to rank.
    if (!is_shared_failure(comm)) throw;
    on_leader(comm, "stopping", [&] {
      const Index step = run.folder->checkpoints().last_step();
      throw std::runtime_error(fmt::format(
          "{}; mend that, and the same command {}", error.what(),
          step > 0 ? fmt::format("goes on from the checkpoint of step {}", step) : "starts again"));
    });
  }
}

// People touch their files to keep them from a purge, so only other contents count as a change.
void reopen_if_touched(Run& run) {
  if (!run.source.weights || !run.source.weights->has_changed()) return;
  const Path place = run.source.weights->folder();
  run.source.copy_from(place);
  if (Checkpoint::exists(place)) {
    Communicator alone;
    Checkpoint::find(place, [](std::string_view) {}, alone);
  } else {
    require(matches_fingerprint(run.record.fingerprints.at("model"), run.source.fingerprint()),
            "{}: it changed while it was in use; restore it, and run the command again",
            place.string());
  }
}

}  // namespace

Run Run::open(const Settings& settings, const Notify& notify, Communicator& comm,
              double started_at) {
  const auto parse = [&](const Settings& all) {
    return collectively(comm, "reading settings", [&] {
      Options options = parse_options(all);
      comm.set_timeout(options.comm_timeout);
      default_out(options);
      require_out_apart_from_data(options);
      if (options.time_limit > 0) options.circumstances.deadline = started_at + options.time_limit;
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

  Run run = collectively(comm, "reading the input", [&] {
    return read_input(settings, options, *folder, start, notify, comm.leads());
  });
  run.folder = std::move(folder);
  require_same_facts(comm, run.record.fingerprints);
  resources.data_bytes = run.data.bytes_held();
  std::optional<DeviceSetting> ran_on;
  if (earlier && run.position.step > 0) {
    ran_on = DeviceSetting::parse(earlier->values.contains("device") ? earlier->values.at("device")
                                                                     : "cpu");
  }
  const PlacedRun placed =
      place_run(run.options, run.source.config, Purpose::train, resources, comm, notify, ran_on);
  const auto& plan = placed.plan;
  run.resources = resources = placed.resources;

  std::vector<RunRecord::Change> changes;
  collectively(comm, "planning", [&] {
    run.record.values["device"] = placed.device.to_string();
    run.record.values["mesh.data"] = std::to_string(plan->layout().mesh.size(Axis::data));
    if (earlier)
      changes = run.record.continue_from(*earlier, run.position.step, run.folder->path());
    require(run.options.steps >= run.position.step,
            "steps is {}, but the run in {} has taken {}; raise steps, or choose another out",
            run.options.steps, run.options.out, run.position.step);
    if (run.position.rate.decay < 1 && run.options.steps > steps_of(*earlier))
      run.position.rate = {.restart = run.position.step};
    const std::string shortfall = explain_out_of_memory(*plan, run.options, resources);
    require(shortfall.empty(), "{}", shortfall);
    require_room_on_disk(run, plan->parameters());
    forecast(*plan);  // It checks the schedules.
  });
  collectively(comm, "loading", [&] {
    run.engine = RunPlan::make_engine(plan, comm, resources.memory_limit);
    load_state(run, run.folder->resumed());
  });
  run.engine->connect(resources.peer_access);
  run.engine->sync_weights();
  run.worst_case_bytes = plan->worst_case_bytes();

  on_leader(comm, "starting", [&] {
    run.folder->begin(run.record, run.position.step);
    if (run.source.has_lora())
      replace_file(run.folder->path() / kBaseFolderFile, run.source.base.folder.string() + "\n");
    announce(run, *plan, notify);
    if (earlier) announce_resume(run, changes, notify);
  });
  collectively(comm, "starting",
               [&] { run.source.keep_only_what_is_copied(run.engine->parameters()); });
  return run;
}

Run::DiskBytes Run::disk_bytes(const Parameters& parameters) const {
  const Index trained = parameters.trained_count(),
              stored = source.has_lora() ? trained : parameters.count();
  return {4 * stored + 8 * trained, size_of(*options.save_dtype) * stored};
}

void Run::log(FunctionRef<void(MetricsLog&)> write) const {
  saying_what_is_kept(
      *this, [&] { on_leader(engine->comm(), "logging", [&] { write(folder->metrics()); }); });
}

// Older checkpoints go only once the new one is on the disk, and nothing is read from them.
void Run::save_checkpoint() {
  log([](MetricsLog& metrics) { metrics.sync(); });
  saying_what_is_kept(*this, [&] {
    const Checkpoints& all = folder->checkpoints();
    collectively(engine->comm(), "saving", [&] { reopen_if_touched(*this); });
    all.save(record, position, source, *engine);
    collectively(engine->comm(), "saving", [&] { source.copy_from(all.folder_of(position.step)); });
    on_leader(engine->comm(), "removing old checkpoints",
              [&] { all.prune(options.keep_checkpoints, position.sound_step); });
  });
}

void Run::export_model(const Notify& notify) {
  saying_what_is_kept(*this, [&] {
    collectively(engine->comm(), "exporting", [&] { reopen_if_touched(*this); });
    turnout::export_model(engine->comm(), result(), source, engine->parameters(), position.step,
                          *options.save_dtype, notify);
  });
}

}  // namespace turnout
