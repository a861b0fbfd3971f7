#include "train/run.h"

#include <algorithm>
#include <cmath>

#include "comm/collectives.h"
#include "core/error.h"
#include "data/selection.h"
#include "io/atomic.h"
#include "io/text.h"
#include "planner/devices.h"
#include "run/exported_model.h"
#include "run/inputs.h"
#include "run/origin.h"
#include "run/rank_consistency.h"
#include "run/trace.h"
#include "train/reference.h"
#include "train/run_summary.h"
#include "train/untrained_parts.h"

namespace turnout {
namespace {

// Checked first, so that the error names a changed setting and not what follows from it.
void require_same_finetuning(const Settings& names, const GivenSettings& given,
                             const RunFolder& folder) {
  const RunRecord now = RunRecord::describe(names, recorded_values(given));
  for (const char* name : {"lora.rank", "lora.alpha", "lora.targets", "freeze"}) {
    now.require_same(*folder.record(), name, folder.path());
  }
}

// With no config.json beside it, transformers may take the tokenizer for one of another class.
void fit_tokenizer_to_adapter(ModelSource& source, Tokenizer& tokenizer, const Log& log) {
  if (!source.has_lora() || !source.tokenizer.has_own_vocabulary()) return;
  try {
    source.tokenizer.replace(tokenizer.files_for(""));
  } catch (const NoPython&) {
    source.tokenizer.remove_vocabulary();
    log.info("without Python the tokenizer is not copied to the adapter; use the base model's");
  }
}

// `start` is the checkpoint that `from` names, if that is needed. The result has no folder yet.
Run read_run(const Settings& names, const GivenSettings& given, const RunFolder& folder,
             const std::optional<Checkpoint>& start, double started_at, const Log& log,
             bool is_rank0) {
  const auto& resumed = folder.resumed();
  if (resumed) require_same_finetuning(names, given, folder);
  Origin origin =
      resumed ? Origin::reopen(given, *folder.record(), *resumed) : Origin::open(given, start, log);
  ModelSource& source = origin.source;
  const RunFacts facts{.began_trained = origin.began_trained,
                       .is_resumed = resumed.has_value(),
                       .rules = folder.record() ? folder.record()->rules : kLatestDataVersion,
                       .started_at = started_at};
  auto [settings, data, preparation] = read_inputs(given, source, facts, DataUse::split, log);
  data->require_enough(settings.sampler.batch, given.data.training);
  require(given.patience == 0 || data->validation().count > 0,
          "patience is set, but the run does not validate; set val_data or val_fraction");
  adapt_untrained_parts(source, *data);
  settings.model = source.config;
  if (source.has_lora()) source.identify_base();
  if (is_rank0) fit_tokenizer_to_adapter(source, preparation->tokenizer(), log);

  RunRecord record = RunRecord::describe(names, settings.values);
  record.rules = facts.rules;
  record.began_trained = origin.began_trained;
  record.fingerprints = origin.fingerprints;
  record.fingerprints["data"] = data->fingerprint();
  if (const auto& corpus = data->validation_corpus()) {
    record.fingerprints["val_data"] = corpus->fingerprint().text();
  }
  if (settings.loss.dpo_beta) {
    const auto known = resumed ? folder.record()->fingerprints : origin.fingerprints;
    const auto found = known.find(resumed ? kReferenceKey : "model");
    record.fingerprints[kReferenceKey] =
        found != known.end() ? found->second : source.fingerprint();
  }
  Run run{.folder = nullptr,
          .out = run_folder_of(given),
          .settings = settings,
          .record = record,
          .source = std::move(source),
          .data = data,
          .sampler = {data, given.data.weights, settings.sampler},
          .position = resumed ? resumed->position : RunPosition{}};
  if (const std::string& trace = settings.trainer.trace; !trace.empty())
    run.trace_file = Trace::file_for(trace, folder.path());
  return run;
}

Index steps_of(const RunRecord& record) {
  const auto steps = record.values.find("steps");
  return steps == record.values.end() ? 0 : parse_settings({*steps}, "run.json: ").steps.value();
}

void require_room_on_disk(const Run& run, const Parameters& parameters) {
  const auto [checkpoint, result, best] = run.disk_bytes(parameters);
  // Replacing the best weights takes room only for a moment, and less than a checkpoint does.
  const bool lacks_best = best > 0 && !std::filesystem::exists(run.best());
  const Index needed = checkpoint + (lacks_best ? best : 0), free = run.folder->free_bytes();
  require(needed <= free || run.is_over(),
          "out: a checkpoint {} {}, but only {} is free at {}; make room, or choose another out",
          lacks_best ? "and the best weights take" : "takes", format_bytes(needed),
          format_bytes(free), run.out);
}

void load_state(const Run& run, const std::optional<Checkpoint>& resumed) {
  Engine& engine = *run.engine;
  run.source.fill_masters(engine.context(), engine.host_context(), engine.parameters(),
                          run.settings.sampler.seed);
  if (resumed) {
    resumed->load_into(engine);
  } else {
    engine.optimizer().reset();
  }
}

}  // namespace

Run Run::open(const Settings& settings, const Log& log, Communicator& comm, double started_at) {
  const auto parse = [&](const Settings& all) {
    return collectively(comm, "reading settings", [&] {
      GivenSettings parsed = parse_settings(all);
      comm.set_timeout(parsed.comm_timeout);
      require_out_apart_from_data(run_folder_of(parsed), parsed.data);
      return parsed;
    });
  };
  GivenSettings given = parse(settings);
  Resources resources = Resources::of(given.hardware, comm);
  require_same_settings(comm, given);
  auto folder = std::make_unique<RunFolder>(run_folder_of(given), log, comm);
  const std::optional<RunRecord> earlier = folder->record();
  std::optional<LayoutChoice> last_layout;
  if (earlier) {
    given = parse(collectively(comm, "reading settings", [&] {
      if (folder->resumed()) last_layout = earlier->layout();
      const Settings all = earlier->with_its_defaults(settings);
      const bool has_same_ranks = last_layout && last_layout->mesh.ranks() == comm.ranks();
      return has_same_ranks ? earlier->with_its_layout(all) : all;
    }));
  }
  on_rank0(comm, "loading trackers",
           [&] { folder->metrics().load_trackers(given.report_to, log); });
  std::optional<Checkpoint> start;
  if (!folder->resumed() && !given.from.empty()) start = Checkpoint::find(given.from, log, comm);
  Run run = collectively(comm, "reading the input", [&] {
    return read_run(settings, given, *folder, start, started_at, log, comm.is_rank0());
  });
  run.folder = std::move(folder);
  require_same_facts(comm, run.record.fingerprints);
  note_start(given, earlier, run.record);  // Each host may have the model at a path of its own.
  resources.data_bytes = run.data->bytes_held();
  PlannerConfig& planner = run.settings.planner;
  planner.before = last_layout;
  // The objective that a resume should keep is the run's own, even if that was not one process's.
  if (last_layout && planner.is_microbatch_open) planner.microbatch = last_layout->microbatch;
  const PlacedRun placed = place_run(planner, run.source.config.spec, resources, comm, log,
                                     last_layout ? earlier->device() : std::nullopt);
  const auto& plan = placed.plan;
  run.resources = resources = placed.resources;

  std::vector<RunRecord::Change> changes;
  collectively(comm, "planning", [&] {
    run.record.values["device"] = placed.device.to_string();
    run.record.set_layout(choice_of(*plan));
    if (earlier)
      changes = run.record.continue_from(*earlier, run.position.step, run.folder->path());
    require(run.settings.trainer.steps >= run.position.step,
            "steps is {}, but the run in {} has taken {}; raise steps, or choose another out",
            run.settings.trainer.steps, run.out, run.position.step);
    if (run.position.rate.decay < 1 && run.settings.trainer.steps > steps_of(*earlier))
      run.position.rate = {.restart = run.position.step};
    const std::string shortfall = explain_out_of_memory(*plan, planner, resources);
    require(shortfall.empty(), "{}", shortfall);
    if (run.settings.loss.dpo_beta) run.reference = stored_reference(*run.folder, run.record);
    require_room_on_disk(run, plan->parameters());
  });
  collectively(comm, "loading", [&] {
    run.engine = RunPlan::make_engine(plan, comm, resources.memory_limit);
    load_state(run, run.folder->resumed());
  });
  run.engine->connect(resources.peer_access);
  run.engine->sync_weights();
  run.worst_case_bytes = plan->worst_case_bytes();

  on_rank0(comm, "starting", [&] {
    run.folder->begin(run.record, run.position.step);
    if (run.source.has_lora())
      replace_file(run.folder->path() / kBaseFolderFile, run.source.base.folder.string() + "\n");
    log_run_summary(run, placed, log);
    if (earlier) log_resume(run, changes, log);
  });
  collectively(comm, "starting",
               [&] { run.source.close_unneeded_files(run.engine->parameters()); });
  planner = planner.pinned(choice_of(*plan));
  return run;
}

}  // namespace turnout
