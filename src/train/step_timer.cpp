#include "train/step_timer.h"

#include <algorithm>

namespace turnout {
namespace {

// A step takes about as long as this many forward passes.
constexpr double kPassesInAStep = 2.5;

}  // namespace

void StepTimer::note_step(double seconds) {
  step_seconds_ = step_seconds_ == 0 ? seconds : 0.9 * step_seconds_ + 0.1 * seconds;
}

void StepTimer::note_save_begun() {
  saved_at_ = now();
  is_saving_ = true;
}

void StepTimer::note_save_ended(double seconds) {
  save_seconds_ = seconds;
  is_saving_ = false;
}

// A slow disk is not kept busy all the time, and the clock never makes a step wait for it.
bool StepTimer::is_time_to_save(Index step) const {
  constexpr double kSecondsBetweenSaves = 600;
  const Index every = run_.settings.checkpoints.save_every;
  if (every > 0) return step % every == 0;
  return !is_saving_ && now() - saved_at_ >= save_seconds_ + kSecondsBetweenSaves;
}

double StepTimer::seconds_left() const {
  const TrainerConfig& config = run_.settings.trainer;
  const Index done = run_.position.step;
  const Index every = config.eval_every > 0 ? config.eval_every : config.steps;
  const Index validations = done == config.steps ? 0 : ceil_div(config.steps, every) - done / every;
  const double each = validation_seconds_ > 0
                          ? validation_seconds_
                          : step_seconds_ / kPassesInAStep *
                                static_cast<double>(run_.data->validation().count) /
                                static_cast<double>(run_.settings.sampler.batch);
  return static_cast<double>(config.steps - done) * step_seconds_ +
         static_cast<double>(validations) * each;
}

bool StepTimer::lacks_time_for(double work_seconds) const {
  if (run_.settings.trainer.time_limit == 0) return false;
  // Until a save has been timed, this assumes a slow disk. The ranks share out whole shards.
  constexpr double kSlowDiskBytesPerSecond = 100e6;
  const auto bytes = static_cast<double>(run_.disk_bytes(run_.engine->parameters()).checkpoint);
  const double on_each_rank = std::max(bytes / static_cast<double>(run_.resources.ranks),
                                       std::min(bytes, static_cast<double>(2 * kShardBytes)));
  const double expected =
      save_seconds_ > 0 ? save_seconds_ : on_each_rank / kSlowDiskBytesPerSecond;
  const double so_far = is_saving_ ? now() - saved_at_ : 0;
  const double writing = std::max(expected, so_far), left = is_saving_ ? writing - so_far : 0;
  // A write that is under way goes on during the work. The last save has a divergence probe.
  const double needed =
      1.5 * (std::max(work_seconds, left) + step_seconds_ / kPassesInAStep + writing) + 0.1;
  return now() - started_at_ + needed > run_.settings.trainer.time_limit;
}

}  // namespace turnout
