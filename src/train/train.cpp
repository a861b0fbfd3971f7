// The training loop.

#include <algorithm>
#include <cmath>

#include "core/clock.h"
#include "core/error.h"
#include "train/learning_rate.h"
#include "train/objective.h"
#include "train/run.h"

namespace turnout {
namespace {

constexpr double kSecondsBetweenSaves = 600;

class Trainer {
 public:
  Trainer(const Settings& settings, const TrainCallbacks& callbacks)
      : callbacks_(callbacks),
        run_(Run::open(settings,
                       [&callbacks](std::string_view message) {
                         if (callbacks.on_message) callbacks.on_message(message);
                       })),
        options_(run_.options),
        schedule_(training_schedule(run_.engine->layers(), options_.batch / options_.microbatch,
                                    options_.remat)),
        load_watch_(run_.source.config.router.options.training),
        saved_step_(run_.position.step) {}

  TrainResult train() {
    finish_interrupted_validation();
    while (run_.position.step < options_.steps && !stopping_) {
      const StepReport report = take_step();
      if (is_time_to_save()) save();
      saving_on_failure([&] {
        if (callbacks_.on_step) callbacks_.on_step(report);
        stopping_ = is_asked_to_stop() || is_out_of_time(step_seconds_);
      });
    }
    save();
    run_.export_model();
    return {run_.position.step == options_.steps && !owes_validation_, run_.position.step,
            run_.folder->model()};
  }

 private:
  StepReport take_step() {
    const double start = now();
    Engine& engine = *run_.engine;
    const Index step = run_.position.step + 1;
    const auto batches =
        saving_on_failure([&] { return run_.data.step_batches(step, options_.microbatch); });
    const Losses losses = compute_gradients(engine, schedule_, batches, options_, step);
    const double norm = engine.optimizer().gradient_norm(engine.context());
    require_finite(losses.cross_entropy + losses.balance + losses.z, "loss", step);
    require_finite(norm, "gradient", step);
    const double rate =
        learning_rate(options_.optimizer, step, options_.steps, run_.position.decay);
    engine.optimizer().update(engine.context(), options_.optimizer, step, rate, norm);
    rebalance_routers(engine, losses.loads, options_.bias_rate);
    run_.position.step = step;

    const double seconds = now() - start;
    step_seconds_ = step_seconds_ == 0 ? seconds : 0.9 * step_seconds_ + 0.1 * seconds;
    StepReport report{
        .step = step,
        .steps = options_.steps,
        .loss = losses.cross_entropy,
        .aux_loss = losses.balance,
        .grad_norm = norm,
        .lr = rate,
        .tokens_per_s = static_cast<double>(options_.batch * options_.seq_len) / seconds};
    const auto log = [&] {
      run_.folder->metrics().append(report,
                                    {losses.z, seconds, engine.parameters().count(), losses.loads});
    };
    try {
      const auto warning = load_watch_.warning_after(step, losses.loads);
      if (warning && callbacks_.on_message) callbacks_.on_message(*warning);
      report.val_loss = validate([&] { return is_asked_to_stop() || is_out_of_time(0); });
    } catch (...) {
      log();
      save();
      throw;
    }
    require_finite(report.val_loss.value_or(0), "validation loss", step);
    report.seconds_left = seconds_left();
    log();
    return report;
  }

  // The weights that gave this are not saved: a resume from them would only fail again.
  void require_finite(double value, std::string_view what, Index step) const {
    if (std::isfinite(value)) return;
    const bool checkpoint_is_at_fault = saved_step_ > 0 && saved_step_ == run_.position.step;
    throw std::runtime_error(fmt::format(
        "step {}: the {} is not finite, so the run stops without saving; {}", step, what,
        checkpoint_is_at_fault
            ? fmt::format("move {} away, because its weights give this, then lower optimizer.lr "
                          "and run again",
                          run_.folder->checkpoints().folder_of(saved_step_).string())
            : fmt::format("lower optimizer.lr and run again, to go on from step {}",
                          saved_step_ + 1)));
  }

  bool validates_at(Index step) const {
    const bool is_due = options_.eval_every > 0 && step % options_.eval_every == 0;
    return run_.data.validation().count > 0 && (is_due || step == options_.steps);
  }

  // If it is due. A stop does not wait for it: the resume does it again, and completes the log.
  std::optional<double> validate(FunctionRef<bool()> give_up) {
    if (!validates_at(run_.position.step)) return std::nullopt;
    const double start = now();
    const auto losses = score(*run_.engine, run_.data.validation(), options_.microbatch, give_up);
    if (!losses) {
      stopping_ = owes_validation_ = true;
      return std::nullopt;
    }
    validation_seconds_ = now() - start;
    return losses->cross_entropy;
  }

  // time_limit does not interrupt this one, or a long validation could hold a run up for ever.
  void finish_interrupted_validation() {
    MetricsLog& metrics = run_.folder->metrics();
    if (!metrics.lacks_validation()) return;
    if (const auto loss = validate([&] { return is_asked_to_stop(); })) {
      require_finite(*loss, "validation loss", run_.position.step);
      metrics.add_validation(*loss);
    }
  }

  bool is_asked_to_stop() const {
    return stopping_ || (callbacks_.should_stop && callbacks_.should_stop());
  }

  // For what can throw between steps, while the state is whole.
  template <class Work>
  std::invoke_result_t<Work> saving_on_failure(const Work& work) {
    try {
      return work();
    } catch (...) {
      save();
      throw;
    }
  }

  bool is_time_to_save() const {
    return options_.save_every > 0 ? run_.position.step % options_.save_every == 0
                                   : now() - saved_at_ >= kSecondsBetweenSaves;
  }

  void save() {
    if (run_.position.step == saved_step_) return;
    const double start = now();
    run_.save_checkpoint();
    saved_step_ = run_.position.step;
    saved_at_ = now();
    save_seconds_ = saved_at_ - start;
  }

  double seconds_left() const {
    const Index done = run_.position.step;
    const Index every = options_.eval_every > 0 ? options_.eval_every : options_.steps;
    const Index validations =
        done == options_.steps ? 0 : ceil_div(options_.steps, every) - done / every;
    // Until one has been timed: a forward pass is about a third of a step.
    const double each = validation_seconds_ > 0
                            ? validation_seconds_
                            : step_seconds_ / 2.5 *
                                  static_cast<double>(run_.data.validation().count) /
                                  static_cast<double>(options_.batch);
    return static_cast<double>(options_.steps - done) * step_seconds_ +
           static_cast<double>(validations) * each;
  }

  // Whether so much more work might leave too little time for a checkpoint and the model.
  bool is_out_of_time(double work_seconds) const {
    if (options_.time_limit == 0) return false;
    constexpr double kSlowDiskBytesPerSecond = 100e6;
    const double bytes = 12 * static_cast<double>(run_.engine->parameters().count());
    const double saving = save_seconds_ > 0 ? save_seconds_ : bytes / kSlowDiskBytesPerSecond;
    const double needed = 1.5 * (work_seconds + saving) + 0.1;
    return now() - started_at_ + needed > options_.time_limit;
  }

  const double started_at_ = now();
  const TrainCallbacks& callbacks_;
  Run run_;
  const Options& options_;
  const Schedule schedule_;
  LoadWatch load_watch_;
  Index saved_step_;
  bool stopping_ = false, owes_validation_ = false;
  double saved_at_ = now();
  double step_seconds_ = 0, validation_seconds_ = 0, save_seconds_ = 0;
};

}  // namespace

TrainResult train(const Settings& settings, const TrainCallbacks& callbacks) {
  return Trainer(settings, callbacks).train();
}

}  // namespace turnout
