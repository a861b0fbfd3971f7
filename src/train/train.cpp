// The training loop. Every rank runs it, and every decision in it is taken by all of them together.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "comm/collectives.h"
#include "core/clock.h"
#include "core/error.h"
#include "core/interruption.h"
#include "core/plural.h"
#include "core/system.h"
#include "io/text.h"
#include "optim/learning_rate.h"
#include "run/exported_model.h"
#include "run/rank_consistency.h"
#include "run/trace.h"
#include "train/objectives/dpo.h"
#include "train/reference.h"
#include "train/run.h"
#include "train/step_timer.h"

namespace turnout {
namespace {

std::unique_ptr<const Objective> objective_of(const Run& run) {
  if (const auto beta = run.settings.loss.dpo_beta)
    return std::make_unique<Dpo>(*beta, run.reference.value());
  return std::make_unique<CausalLm>();
}

NamedMetrics prefixed(const std::string& prefix, const std::optional<Losses>& losses) {
  NamedMetrics metrics = losses ? losses->metrics : NamedMetrics();
  for (auto& [name, value] : metrics) name.insert(0, prefix);
  return metrics;
}

std::optional<double> loss_in(const std::optional<Losses>& losses) {
  return losses ? std::optional(losses->loss) : std::nullopt;
}

class Trainer {
 public:
  Trainer(Run run, const TrainCallbacks& callbacks, Log log, double started_at)
      : callbacks_(callbacks),
        log_(std::move(log)),
        comm_(run.engine->comm()),
        run_(std::move(run)),
        config_(run_.settings.trainer),
        microbatch_(run_.settings.planner.microbatch),
        engine_(*run_.engine),
        objective_(objective_of(run_)),
        schedule_(engine_.schedule(Purpose::train, engine_.layout().microbatches_in(
                                                       run_.settings.sampler.batch, microbatch_))),
        timer_(run_, started_at),
        load_monitor_(run_.source.config.router.options.training, run_.position.warned),
        first_step_(run_.position.step),
        saved_step_(first_step_) {
    if (run_.trace_file) trace_.emplace(comm_);
  }

  TrainResult train() {
    if (!complete_reference()) {
      explain_stop_for_memory();
      return {};
    }
    finish_interrupted_validation();
    run_.export_best(log_);
    validate_start();
    while (!run_.is_over() && !stopping_) {
      const std::optional<StepReport> report = take_step();
      if (!report) break;
      saving_on_failure([&] { run_.export_best(log_); });
      judge_high_loss(report->loss);
      if (any_over_ranks(comm_, timer_.is_time_to_save(), "deciding to save")) check_and_save();
      stopping_ = saving_on_failure([&] {
        return all_stop([&] {
          if (callbacks_.on_step && comm_.is_rank0()) callbacks_.on_step(*report);
          return is_asked_to_stop() || timer_.lacks_time_for_a_step();
        });
      });
    }
    check_and_save();
    explain_stop_for_memory();
    if (run_.position.last_good_step == run_.position.step) {
      run_.export_model(log_);
    } else {
      on_rank0(comm_, "stopping", [&] {
        log_.info("the loss is in a spike, so {} is left as it was", run_.result().string());
      });
    }
    if (trace_) {
      trace_->is_empty() ? log_.warning("no step was taken, so there is no trace")
                         : trace_->write(run_.trace_file.value());
    }
    const bool is_finished = run_.is_over() && !owes_validation_;
    if (is_finished) log_best();
    return {is_finished, run_.position.step, run_.result()};
  }

 private:
  // DPO's reference is the model before its first update. Returns false after a stop, which keeps
  // the scores so far for the next attempt. So does a kill, but for the last ten minutes'.
  bool complete_reference() {
    constexpr double kSecondsBetweenSaves = 600;
    if (!run_.reference || first_step_ > 0) return true;
    for (bool is_whole = false; !is_whole;) {
      const double save_at = now() + kSecondsBetweenSaves;
      const auto pauses = [&] { return all_stop([&] { return must_stop() || now() > save_at; }); };
      is_whole = score_reference(engine_,
                                 {run_.data->all_sequences(), microbatch_, kReferenceTask, pauses},
                                 *run_.reference);
      run_.save_reference();
      if (!is_whole && (engine_.oom_bytes() > 0 || all_stop([&] { return must_stop(); })))
        return false;
    }
    return true;
  }

  // Returns nothing if a rank had no room for the tokens that were routed to it.
  std::optional<StepReport> take_step() {
    const double start = now();
    const Index sent_before = comm_.bytes_sent();
    if (trace_) trace_->begin_step();
    const Index step = run_.position.step + 1;
    const auto batches = saving_on_failure([&] {
      return collectively(comm_, "reading data", [&] {
        return run_.sampler.step_batches(step, microbatch_, engine_.layout(), comm_.rank());
      });
    });
    const Losses losses = compute_gradients(engine_, schedule_, batches, run_.settings.loss,
                                            run_.settings.sampler.seed, step, *objective_);
    if (engine_.oom_bytes() > 0) return std::nullopt;
    const double rate = update(step, losses);
    if (trace_) trace_->end_step();

    const double seconds = now() - start;
    timer_.note_step(seconds);
    StepReport report{.step = step,
                      .steps = config_.steps,
                      .loss = losses.loss,
                      .aux_loss = losses.auxiliary,
                      .grad_norm = losses.gradient_norm,
                      .lr = rate,
                      .tokens_per_s = static_cast<double>(losses.tokens) / seconds};
    const Index sent = comm_.bytes_sent() - sent_before;
    std::optional<Losses> validation;
    try {
      on_rank0(comm_, "watching the load", [&] {
        if (const auto warning = load_monitor_.warning_after(step, losses.loads))
          log_.write(LogLevel::warning, *warning);
      });
      validation = validate([&] { return must_stop(); });
    } catch (...) {
      if (!is_shared_failure(comm_)) throw;
      write_metrics(report, losses, validation, seconds, sent);
      save_unchecked();
      throw;
    }
    if (validation) note_validation(validation->loss);
    report.val_loss = loss_in(validation);
    report.seconds_left = run_.stops_early() ? 0 : timer_.seconds_left();
    write_metrics(report, losses, validation, seconds, sent);
    return report;
  }

  // Returns the learning rate.
  double update(Index step, const Losses& losses) {
    const double all = losses.loss + losses.auxiliary + losses.z;
    require_finite(std::accumulate(losses.mtp.begin(), losses.mtp.end(), all), "loss", step);
    require_finite(losses.gradient_norm, "gradient", step);
    const double rate = learning_rate(run_.settings.lr, step, config_.steps, run_.position.rate);
    engine_.update(run_.settings.optimizer.at(step, rate, losses.gradient_norm));
    rebalance_routers(engine_, losses.loads, config_.bias_rate);
    run_.position.step = step;
    if (losses.targets > 0) run_.position.divergence.note(step, losses.loss, config_.max_loss_rise);
    return rate;
  }

  void write_metrics(StepReport& report, const Losses& losses,
                     const std::optional<Losses>& validation, double seconds, Index bytes_sent) {
    const auto of_ranks = [&](Index own) {
      const auto all = all_gather_values(comm_, static_cast<double>(own), "collecting metrics");
      return std::vector<Index>(all.begin(), all.end());
    };
    if (rank_parameters_.empty()) rank_parameters_ = of_ranks(engine_.parameters().stored_count());
    const std::optional<Losses> start = std::exchange(start_validation_, {});
    const StepDetails details{losses.z,
                              seconds,
                              losses.mtp,
                              losses.loads,
                              std::ranges::max(of_ranks(peak_resident_bytes())),
                              rank_parameters_,
                              of_ranks(bytes_sent),
                              loss_in(start),
                              losses.metrics,
                              prefixed("start_val_", start),
                              prefixed("val_", validation)};
    run_.write_metrics([&](MetricsLog& metrics) { metrics.append(report, details); });
  }

  void require_finite(double value, std::string_view what, Index step) const {
    if (!std::isfinite(value)) stop_diverged(step, fmt::format("the {} is not finite", what));
  }

  // The weights that gave this are not saved: a resume from them would only fail again.
  [[noreturn]] void stop_diverged(Index step, const std::string& symptom) const {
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
    on_rank0(comm_, "stopping", [&] { checkpoints.set_aside_after(good, "diverged"); });
    collectively(comm_, "stopping", [&] { throw std::runtime_error(message); });
    std::terminate();
  }

  // The loss of the present weights on that step's batch. Nothing if a rank had no room for it.
  std::optional<double> loss_on_batch_of(Index step) {
    if (engine_.oom_bytes() > 0) return std::nullopt;
    return loss_in(saving_on_failure([&] {
      return score(engine_, {run_.sampler.step_sequences(step), microbatch_}, *objective_);
    }));
  }

  // How much worse the weights now do on the last batch from before the loss rose.
  std::optional<double> probe_loss_increase() {
    const DivergenceDetector& divergence = run_.position.divergence;
    if (divergence.stable_step == 0 || std::isinf(config_.max_loss_rise)) return std::nullopt;
    const auto loss = loss_on_batch_of(divergence.stable_step);
    return loss ? std::optional(*loss - divergence.stable_loss) : std::nullopt;
  }

  // The loss of one small batch may jump by itself, so the latest batch must agree.
  bool is_good_with(std::optional<double> loss_increase) {
    const DivergenceDetector& divergence = run_.position.divergence;
    if (!loss_increase || divergence.are_weights_sound(*loss_increase, config_.max_loss_rise))
      return true;
    const auto latest = loss_on_batch_of(run_.position.step);
    return latest && std::isfinite(*loss_increase) &&
           *latest <= divergence.baseline + config_.max_loss_rise / 2;
  }

  [[noreturn]] void stop_risen(double loss_increase) const {
    const double before = run_.position.divergence.stable_loss;
    require_finite(loss_increase, "loss", run_.position.step);
    stop_diverged(
        run_.position.step,
        fmt::format("the loss has diverged from {} to {}, which max_loss_rise does not allow",
                    format_figure(before), format_figure(before + loss_increase)));
  }

  void judge_high_loss(double loss) {
    DivergenceDetector& divergence = run_.position.divergence;
    const double max_rise = config_.max_loss_rise;
    const auto loss_increase =
        divergence.wants_probe(max_rise) ? probe_loss_increase() : std::nullopt;
    if (!loss_increase) return;
    if (divergence.is_data_harder(*loss_increase, max_rise)) {
      divergence.rebase(run_.position.step, loss);
    } else if (divergence.is_overdue(max_rise) && !is_good_with(loss_increase)) {
      stop_risen(*loss_increase);
    }
  }

  // A spike may pass, so it is saved too, but never in place of the last good weights.
  void check_and_save() {
    RunPosition& position = run_.position;
    const bool is_saved = position.step == saved_step_, is_last = run_.is_over();
    if (is_saved && (!is_last || position.last_good_step == position.step)) return;
    const double start = now();
    const auto loss_increase = probe_loss_increase();
    const bool is_good = is_good_with(loss_increase);
    if (!is_good && (is_last || !std::isfinite(loss_increase.value())))
      stop_risen(loss_increase.value());
    if (is_saved) {
      position.last_good_step = position.step;
    } else {
      save(is_good);
      timer_.note_save(now() - start);
    }
  }

  // With no step taken, such a stop is an error: a script that requeues early stops would never
  // end.
  void explain_stop_for_memory() {
    const Index needed = engine_.oom_bytes();
    if (needed == 0) return;
    collectively(comm_, "stopping", [&] {
      const std::string message = fmt::format(
          "after step {}, routing needs at least {} on a rank, but {}; the run stops and loses "
          "nothing. Any routing fits in memory_limit={}MiB, or less with a lower microbatch",
          run_.position.step, format_bytes(needed),
          limit_of(run_.settings.planner.hardware, run_.resources),
          ceil_div(run_.worst_case_bytes, 1 << 20));
      if (run_.position.step == first_step_) throw InputError(message);
      log_.write(LogLevel::warning, message);
    });
  }

  bool validates_at(Index step) const {
    const bool is_due = config_.eval_every > 0 && step % config_.eval_every == 0;
    return run_.data->validation().count > 0 && (is_due || step == config_.steps);
  }

  std::optional<Losses> score_held_out(FunctionRef<bool()> give_up) {
    return score(
        engine_,
        {run_.data->validation(), microbatch_, "validating", [&] { return all_stop(give_up); }},
        *objective_);
  }

  // Validates if that is due. A stop does not wait for it: the resume does it again, and completes
  // the log.
  std::optional<Losses> validate(FunctionRef<bool()> give_up) {
    if (!validates_at(run_.position.step)) return std::nullopt;
    const double start = now();
    auto losses = score_held_out(give_up);
    if (!losses) {
      stopping_ = owes_validation_ = true;
      return std::nullopt;
    }
    timer_.note_validation(now() - start);
    return losses;
  }

  void note_validation(double loss) {
    require_finite(loss, "validation loss", run_.position.step);
    run_.position.validation.note(run_.position.step, loss);
  }

  void log_best() {
    on_rank0(comm_, "stopping", [&] {
      if (run_.position.step < config_.steps) {
        log_.info("stopping early after step {}: val_loss has not fallen for {}",
                  run_.position.step, plural(run_.position.validation.since_best, "validation"));
      }
      if (const auto loss = exported_loss(run_.best())) {
        log_.info("best: val_loss {:.4f} at step {}, in {}", *loss, exported_step(run_.best()),
                  run_.best().string());
      }
    });
  }

  // A fine-tune validates before its first step, so that its gain shows. A stop skips that, and
  // then takes effect after the first step.
  void validate_start() {
    if (first_step_ > 0 || !run_.record.began_trained || run_.data->validation().count == 0) return;
    const auto losses = score_held_out([&] { return must_stop(); });
    if (!losses || !std::isfinite(losses->loss)) return;
    start_validation_ = losses;
    on_rank0(comm_, "validating",
             [&] { log_.info("before training: val_loss {:.4f}", losses->loss); });
  }

  // time_limit does not interrupt this one, or a long validation could hold a run up for ever.
  // The log may have a validation that the checkpoint lacks, if an earlier resume was killed.
  void finish_interrupted_validation() {
    const bool is_noted = run_.position.validation.last_step == first_step_;
    const bool log_lacks = any_over_ranks(
        comm_, comm_.is_rank0() && run_.folder->metrics().lacks_validation(), "resuming");
    if (is_noted && !log_lacks) return;
    const auto losses = validate([&] { return is_asked_to_stop(); });
    if (!losses) return;
    note_validation(losses->loss);
    if (!log_lacks) return;
    run_.write_metrics([&](MetricsLog& metrics) {
      metrics.add_validation(losses->loss, prefixed("val_", losses));
    });
  }

  bool is_asked_to_stop() const {
    return stopping_ || (callbacks_.should_stop && callbacks_.should_stop());
  }

  bool must_stop() const { return is_asked_to_stop() || timer_.is_out_of_time(); }

  // Whether any rank wants to stop. Asking may call the user's code, and so may throw.
  bool all_stop(FunctionRef<bool()> wants_to) {
    return any_over_ranks(comm_, collectively(comm_, "deciding to stop", wants_to),
                          "deciding to stop");
  }

  // Runs work that can throw between steps, while the state is consistent, and saves if it does.
  template <class Work>
  std::invoke_result_t<Work> saving_on_failure(const Work& work) {
    try {
      return work();
    } catch (...) {
      if (is_shared_failure(comm_)) save_unchecked();
      throw;
    }
  }

  // After an error the data may be unreadable, so the running loss stands in for a check.
  void save_unchecked() {
    if (run_.position.step != saved_step_) save(run_.position.divergence.raised_steps == 0);
  }

  void save(bool is_good) {
    if (is_good) run_.position.last_good_step = run_.position.step;
    run_.save_checkpoint();
    saved_step_ = run_.position.step;
  }

  const TrainCallbacks& callbacks_;
  const Log log_;
  Communicator& comm_;
  Run run_;
  const TrainerConfig& config_;
  const Index microbatch_;
  Engine& engine_;
  const std::unique_ptr<const Objective> objective_;
  const Schedule schedule_;
  StepTimer timer_;
  LoadMonitor load_monitor_;
  std::optional<Trace> trace_;
  std::vector<Index> rank_parameters_;
  std::optional<Losses> start_validation_;
  const Index first_step_;
  Index saved_step_;
  bool stopping_ = false, owes_validation_ = false;
};

// The user's code may call MPI itself, which it may not do while our thread does.
template <class Result, class... Args>
std::function<Result(Args...)> with_mpi_paused(std::function<Result(Args...)> callback,
                                               Communicator& comm) {
  if (!callback) return {};
  return [&comm, callback = std::move(callback)](Args... args) {
    const auto paused = comm.pause();
    return callback(args...);
  };
}

// Only rank 0 reports.
Log log_to(const TrainCallbacks& callbacks, const Communicator& comm) {
  if (!comm.is_rank0()) return {};
  return Log([&callbacks](LogLevel level, std::string_view message) {
    if (callbacks.on_log) callbacks.on_log(level, message);
    if (callbacks.on_message) callbacks.on_message(with_level(level, message));
  });
}

// Returns nothing if any rank was interrupted.
std::optional<Run> open_unless_interrupted(const Settings& settings,
                                           const TrainCallbacks& callbacks, Communicator& comm,
                                           double started_at) {
  try {
    const InterruptionScope scope(callbacks.should_cancel);
    return Run::open(settings, log_to(callbacks, comm), comm, started_at);
  } catch (const std::runtime_error& error) {
    // Other ranks have only its message.
    const bool is_interruption = std::string_view(error.what()).ends_with(Interrupted().what());
    if (!is_interruption || !is_shared_failure(comm)) throw;
    return std::nullopt;
  }
}

}  // namespace

TrainResult train(const Settings& settings, const TrainCallbacks& given, Communicator& comm) {
  const double started_at = now();
  const TrainCallbacks callbacks{
      with_mpi_paused(given.on_step, comm), with_mpi_paused(given.on_message, comm),
      with_mpi_paused(given.should_stop, comm), with_mpi_paused(given.should_cancel, comm),
      with_mpi_paused(given.on_log, comm)};
  std::optional<Run> run = open_unless_interrupted(settings, callbacks, comm, started_at);
  return run ? Trainer(std::move(*run), callbacks, log_to(callbacks, comm), started_at).train()
             : TrainResult{};
}

TrainResult train(const Settings& settings, const TrainCallbacks& callbacks) {
  TrainResult result;
  const std::thread::id caller = std::this_thread::get_id();
  on_run_ranks(settings, Purpose::train, [&](Communicator& comm) {
    if (std::this_thread::get_id() == caller) {
      result = train(settings, callbacks, comm);
    } else {
      train(settings, {}, comm);
    }
  });
  return result;
}

}  // namespace turnout
