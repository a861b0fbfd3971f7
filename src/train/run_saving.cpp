// What a run writes: its metrics, checkpoints and results.

#include <cmath>

#include "comm/collectives.h"
#include "core/error.h"
#include "run/exported_model.h"
#include "run/origin.h"
#include "train/run.h"

namespace turnout {
namespace {

// People touch their files to keep them from a purge, so only other contents count as a change.
void reopen_if_touched(Run& run) {
  if (!run.source.weights || !run.source.weights->has_changed()) return;
  if (run.source.has_lora()) return run.source.reopen_base();
  const Path place = run.source.weights->folder();
  run.source.copy_from(place);
  if (Checkpoint::exists(place)) {
    Communicator alone;
    Checkpoint::find(place, {}, alone);
  } else {
    const auto began = run.record.fingerprints.find("model");  // A run `from` a best has none.
    require(began != run.record.fingerprints.end() &&
                matches_fingerprint(began->second, run.source.fingerprint()),
            "{}: it changed while it was in use; restore it, and run the command again",
            place.string());
  }
}

void export_result(Run& run, const Path& result, std::optional<double> val_loss, const Log& log) {
  run.with_resume_hint([&] {
    Communicator& comm = run.engine->comm();
    collectively(comm, "exporting", [&] { reopen_if_touched(run); });
    export_model(comm, result, run.source, run.engine->parameters(), run.position.step,
                 run.settings.checkpoints.result_type, log, val_loss);
  });
}

}  // namespace

Run::DiskBytes Run::disk_bytes(const Parameters& parameters) const {
  const Index trained = parameters.trained_count(),
              stored = source.has_lora() ? trained : parameters.count();
  const Index result = size_of(settings.checkpoints.result_type) * stored;
  return {size_of(StoredType::f32) * stored +
              Optimizer::state_bytes_per_element(MomentType::f32) * trained,
          result, data->validation().count > 0 ? result : 0};
}

void Run::with_resume_hint(FunctionRef<void()> write) const {
  Communicator& comm = engine->comm();
  try {
    write();
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {  // Its type may differ from rank to rank.
    if (!is_shared_failure(comm)) throw;
    on_rank0(comm, "stopping", [&] {
      const Index step = folder->checkpoints().last_step();
      throw std::runtime_error(fmt::format(
          "{}; fix that, and the same command {}", error.what(),
          step > 0 ? fmt::format("resumes from the checkpoint of step {}", step) : "starts again"));
    });
  }
}

void Run::write_metrics(FunctionRef<void(MetricsLog&)> write) const {
  with_resume_hint([&] { on_rank0(engine->comm(), "logging", [&] { write(folder->metrics()); }); });
}

CheckpointContents Run::checkpoint_contents() {
  const Parameters& parameters = engine->parameters();
  std::vector<StoredTensor> weights = collectively(engine->comm(), "saving", [&] {
    reopen_if_touched(*this);
    return source.tensors_to_write(parameters, StoredType::f32, WeightForm::checkpoint);
  });
  const bool needs_counts =
      source.config.router.options.training.balance_loss == RoutingOptions::BalanceLoss::batch ||
      engine->layout().expert_copies > 0;
  return {record,
          source,
          parameters,
          reference,
          position,
          needs_counts ? engine->route_counts() : std::vector<Index>(),
          std::move(weights),
          stored_state_of(engine->optimizer())};
}

// Older checkpoints go only once the new one is on the disk, and nothing is read from them.
void Run::write_checkpoint(Communicator& comm, const CheckpointContents& contents,
                           FunctionRef<Index()> last_good_step) {
  const Checkpoints& all = folder->checkpoints();
  on_rank0(comm, "logging", [&] { folder->metrics().sync(); });
  Index spared = 0;
  all.save(comm, contents, [&] { return spared = last_good_step(); });
  collectively(comm, "saving", [&] { source.copy_from(all.folder_of(contents.position.step)); });
  on_rank0(comm, "removing old checkpoints", [&] { all.prune(settings.checkpoints.keep, spared); });
}

void Run::export_model(const Log& log) { export_result(*this, result(), std::nullopt, log); }

// The folder may be ahead of the checkpoint that the run resumed from, so its own loss counts too.
void Run::export_best(const Log& log) {
  const EarlyStopping& validation = position.validation;
  const bool is_lower = collectively(engine->comm(), "exporting", [&] {
    return engine->comm().is_rank0() &&
           validation.best_loss < exported_loss(best()).value_or(INFINITY);
  });
  if (any_over_ranks(engine->comm(), is_lower, "exporting"))
    export_result(*this, best(), validation.best_loss, log);
}

void Run::save_reference() const {
  with_resume_hint([&] {
    on_rank0(engine->comm(), "saving",
             [&] { reference->write(folder->path() / ReferenceScores::kFile); });
  });
}

}  // namespace turnout
