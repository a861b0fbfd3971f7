#include "train/divergence_checks.h"

#include <cmath>

#include "io/text.h"

namespace turnout {

void DivergenceChecks::require_finite(double value, std::string_view what, Index step) {
  if (!std::isfinite(value)) stop_diverged(step, fmt::format("the {} is not finite", what));
}

// The weights that gave this are not saved: a resume from them would only fail again.
void DivergenceChecks::stop_diverged(Index step, const std::string& symptom) {
  saver_.awaits_verdict() ? saver_.discard() : saver_.finish();
  const Checkpoints& checkpoints = run_.folder->checkpoints();
  const Index good = run_.position.last_good_step;
  const bool checkpoint_is_at_fault = good > 0 && good == run_.position.step;
  const std::string message = fmt::format(
      "step {}: {}, so the run stops without saving; {}", step, symptom,
      checkpoint_is_at_fault
          ? fmt::format("move {} away, because its weights give this, then lower optimizer.lr "
                        "and run again",
                        checkpoints.folder_of(good).string())
          : fmt::format("lower optimizer.lr and run again, to resume from step {}", good + 1));
  Communicator& comm = run_.engine->comm();
  on_rank0(comm, "stopping", [&] { checkpoints.set_aside_after(good, "diverged"); });
  collectively(comm, "stopping", [&] { throw std::runtime_error(message); });
  std::terminate();
}

void DivergenceChecks::stop_risen(double loss_increase) {
  const double before = detector().stable_loss;
  require_finite(loss_increase, "loss", run_.position.step);
  stop_diverged(
      run_.position.step,
      fmt::format("the loss has diverged from {} to {}, which max_loss_rise does not allow",
                  format_figure(before), format_figure(before + loss_increase)));
}

// The loss of the present weights on that step's batch. Nothing if a rank had no room for it.
std::optional<double> DivergenceChecks::loss_on_batch_of(Index step) {
  Engine& engine = *run_.engine;
  if (engine.oom_bytes() > 0) return std::nullopt;
  const auto losses = saver_.saving_on_failure([&] {
    return score(engine, {run_.sampler.step_sequences(step), run_.settings.planner.microbatch},
                 objective_);
  });
  return losses ? std::optional(losses->loss) : std::nullopt;
}

bool DivergenceChecks::can_probe() const {
  return detector().stable_step > 0 && !std::isinf(max_rise());
}

// How much worse the weights now do on the last batch from before the loss rose.
std::optional<double> DivergenceChecks::probe_loss_increase() {
  const auto loss = can_probe() ? loss_on_batch_of(detector().stable_step) : std::nullopt;
  return loss ? std::optional(*loss - detector().stable_loss) : std::nullopt;
}

// The loss of one small batch may jump by itself, so the latest batch must agree.
bool DivergenceChecks::is_good_with(std::optional<double> loss_increase) {
  if (!loss_increase || detector().are_weights_sound(*loss_increase, max_rise())) return true;
  const auto latest = loss_on_batch_of(run_.position.step);
  return latest && std::isfinite(*loss_increase) && *latest <= detector().baseline + max_rise() / 2;
}

void DivergenceChecks::judge_high_loss(double loss) {
  const auto loss_increase = wants_probe() ? probe_loss_increase() : std::nullopt;
  if (!loss_increase) return;
  if (detector().is_data_harder(*loss_increase, max_rise())) {
    detector().rebase(run_.position.step, loss);
  } else if (detector().is_overdue(max_rise()) && !is_good_with(loss_increase)) {
    stop_risen(*loss_increase);
  }
}

// A spike may pass, so it is saved too, but never in place of the last good weights.
bool DivergenceChecks::judge_by_probe() {
  const auto loss_increase = probe_loss_increase();
  const bool is_good = is_good_with(loss_increase);
  if (!is_good && (run_.is_over() || !std::isfinite(loss_increase.value())))
    stop_risen(loss_increase.value());
  return is_good;
}

void DivergenceChecks::check_and_save() {
  if (saver_.awaits_verdict()) saver_.judge(judge_by_probe());
  saver_.finish();
  RunPosition& position = run_.position;
  if (!saver_.has_present_step()) {
    saver_.save(judge_by_probe());
  } else if (run_.is_over() && position.last_good_step != position.step && judge_by_probe()) {
    position.last_good_step = position.step;
  }
}

void DivergenceChecks::begin_save() {
  saver_.begin();
  if (!can_probe() || detector().raised_steps > 0) saver_.judge(judge_by_probe());
}

void DivergenceChecks::judge_by_next_step(const Losses& next) {
  if (!saver_.awaits_verdict()) return;
  const bool is_calm = next.targets > 0 && next.loss <= detector().baseline + max_rise() / 4;
  saver_.judge(is_calm || judge_by_probe());
}

}  // namespace turnout
