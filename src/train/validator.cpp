#include "train/validator.h"

#include <cmath>

#include "core/plural.h"
#include "run/exported_model.h"

namespace turnout {

NamedMetrics prefixed(const std::string& prefix, const std::optional<Losses>& losses) {
  NamedMetrics metrics = losses ? losses->metrics : NamedMetrics();
  for (auto& [name, value] : metrics) name.insert(0, prefix);
  return metrics;
}

bool Validator::is_due() const {
  const TrainerConfig& config = run_.settings.trainer;
  const Index step = run_.position.step;
  const bool is_regular = config.eval_every > 0 && step % config.eval_every == 0;
  return run_.data->validation().count > 0 && (is_regular || step == config.steps);
}

std::optional<Losses> Validator::score_held_out(FunctionRef<bool()> give_up) {
  return score(*run_.engine,
               {run_.data->validation(), run_.settings.planner.microbatch, "validating",
                [&] { return stops_.any(give_up); }},
               objective_);
}

std::optional<Losses> Validator::validate_unless(FunctionRef<bool()> give_up) {
  if (!is_due()) return std::nullopt;
  const double start = now();
  auto losses = score_held_out(give_up);
  if (!losses) {
    stops_.stop();
    is_owed_ = true;
    return std::nullopt;
  }
  timer_.note_validation(now() - start);
  return losses;
}

std::optional<Losses> Validator::validate() {
  return validate_unless([&] { return stops_.must_stop(); });
}

void Validator::note(const Losses& losses) {
  checks_.require_finite(losses.loss, "validation loss", run_.position.step);
  run_.position.validation.note(run_.position.step, losses.loss);
}

// time_limit does not interrupt this one, or a long validation could hold a run up for ever.
// The log may have a validation that the checkpoint lacks, if an earlier resume was killed.
void Validator::finish_interrupted() {
  const bool is_noted = run_.position.validation.last_step == run_.position.step;
  const bool log_lacks = any_over_ranks(
      comm(), comm().is_rank0() && run_.folder->metrics().lacks_validation(), "resuming");
  if (is_noted && !log_lacks) return;
  const auto losses = validate_unless([&] { return stops_.is_asked(); });
  if (!losses) return;
  note(*losses);
  if (!log_lacks) return;
  run_.write_metrics(
      [&](MetricsLog& metrics) { metrics.add_validation(losses->loss, prefixed("val_", losses)); });
}

std::optional<Losses> Validator::validate_start(const Log& log) {
  if (run_.position.step > 0 || !run_.record.began_trained || run_.data->validation().count == 0)
    return std::nullopt;
  auto losses = score_held_out([&] { return stops_.must_stop(); });
  if (!losses || !std::isfinite(losses->loss)) return std::nullopt;
  on_rank0(comm(), "validating",
           [&] { log.info("before training: val_loss {:.4f}", losses->loss); });
  return losses;
}

void Validator::log_best(const Log& log) {
  on_rank0(comm(), "stopping", [&] {
    if (run_.position.step < run_.settings.trainer.steps) {
      log.info("stopping early after step {}: val_loss has not fallen for {}", run_.position.step,
               plural(run_.position.validation.since_best, "validation"));
    }
    if (const auto loss = exported_loss(run_.best())) {
      log.info("best: val_loss {:.4f} at step {}, in {}", *loss, exported_step(run_.best()),
               run_.best().string());
    }
  });
}

}  // namespace turnout
