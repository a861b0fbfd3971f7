// The training loop. Every rank runs it, and every decision in it is taken by all of them together.
// In an ordinary step they do that in one collective, before the update. What a rank learns after
// it waits for the next step's, and if it is a stop or an error, that step is discarded.

#include "train/trainer.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/system.h"
#include "io/text.h"
#include "optim/learning_rate.h"
#include "run/trace.h"
#include "train/batch_reader.h"
#include "train/objectives/causal_lm.h"
#include "train/objectives/dpo.h"
#include "train/reference.h"
#include "train/step_news.h"
#include "train/validator.h"

namespace turnout {
namespace {

std::unique_ptr<const Objective> objective_of(const Run& run) {
  if (const auto beta = run.settings.loss.dpo_beta)
    return std::make_unique<Dpo>(*beta, run.reference.value());
  return std::make_unique<CausalLm>();
}

std::optional<double> loss_in(const std::optional<Losses>& losses) {
  return losses ? std::optional(losses->loss) : std::nullopt;
}

class Trainer {
 public:
  Trainer(Run& run, const TrainCallbacks& callbacks, const Log& log, double started_at)
      : run_(run),
        callbacks_(callbacks),
        log_(log),
        engine_(*run.engine),
        comm_(engine_.comm()),
        config_(run.settings.trainer),
        objective_(objective_of(run)),
        schedule_(engine_.schedule(
            Purpose::train, engine_.layout().microbatches_in(run.settings.sampler.batch,
                                                             run.settings.planner.microbatch))),
        first_step_(run.position.step),
        update_bytes_(engine_.update_bytes()),
        load_monitor_(run.source.config.router.options.training, run.position.warned),
        timer_(run, started_at),
        reader_(run, *objective_),
        saver_(run, timer_),
        stops_(run, callbacks, timer_, saver_),
        checks_(run, *objective_, saver_),
        validator_(run, *objective_, timer_, stops_, checks_) {
    if (run.trace_file) trace_.emplace(comm_);
    const auto stored = static_cast<double>(engine_.parameters().stored_count());
    for (const double each : all_gather_values(comm_, stored, "counting parameters"))
      rank_parameters_.push_back(static_cast<Index>(each));
  }

  // Ranks that fail together leave nothing in flight, so that they can go on to other work.
  TrainResult train() {
    try {
      return train_and_export();
    } catch (...) {
      if (!is_shared_failure(comm_)) throw;
      engine_.await_weights();
      saver_.finish_quietly();
      throw;
    }
  }

 private:
  // A step whose passes are over.
  struct Step {
    Losses losses;
    StepNews news;
    StepReport report{};
    double seconds = 0;
  };

  TrainResult train_and_export() {
    if (!complete_reference(run_, stops_)) {
      explain_stop_for_memory();
      return {};
    }
    validator_.finish_interrupted();
    export_best();
    start_validation_ = validator_.validate_start(log_);
    while (!run_.is_over() && !stops_.is_stopping()) take_step();
    engine_.await_weights();
    checks_.check_and_save();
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
    const bool is_finished = run_.is_over() && !validator_.is_owed();
    if (is_finished) validator_.log_best(log_);
    return {is_finished, run_.position.step, run_.result()};
  }

  void take_step() {
    const double start = now();
    if (trace_) trace_->begin_step();
    Step step = run_passes();
    if (step.news.ends_before) return stops_.agree();
    if (step.news.refused_tokens) return stops_.stop();

    const double saving_from = now();
    checks_.judge_by_next_step(step.losses);
    step.news.has_write_ended ? saver_.finish() : saver_.release_state();
    const double saving_seconds = now() - saving_from;

    const double rate = update(step.losses);
    if (trace_) trace_->end_step();
    step.seconds = now() - start - saving_seconds;
    timer_.note_step(step.seconds);
    step.report = {.step = run_.position.step,
                   .steps = config_.steps,
                   .loss = step.losses.loss,
                   .aux_loss = step.losses.auxiliary,
                   .grad_norm = step.losses.gradient_norm,
                   .lr = rate,
                   .tokens_per_s = static_cast<double>(step.losses.tokens) / step.seconds};
    is_ordinary(step.news) ? end_alone(step) : end_together(step);
  }

  Step run_passes() {
    const StepBatches batches = saver_.saving_on_failure([&] { return reader_.take(); });
    const Index step = run_.position.step + 1, sent_before = comm_.bytes_sent();
    StepNews news;
    Losses losses = compute_gradients(
        engine_, schedule_, batches, run_.settings.loss, run_.settings.sampler.seed, step,
        *objective_, [&](std::vector<double>& totals) {
          news = own_news(step, comm_.bytes_sent() - sent_before + update_bytes_);
          news.share(comm_, totals, batches.counts.size());
        });
    if (news.next_counts) reader_.set_counts_ahead(*news.next_counts);
    return {std::move(losses), std::move(news)};
  }

  // Several ranks ask about stopping here too, so that a signal costs them no further step.
  StepNews own_news(Index step, Index bytes_sent) {
    const bool ends_before = stops_.has_news();
    if (comm_.ranks() > 1) {
      stops_.ask_user();
      stops_.ask_clock();
    }
    return {.ends_before = ends_before,
            .ends_after = stops_.has_news(),
            .refused_tokens = engine_.has_refused_tokens(),
            .is_time_to_save = timer_.is_time_to_save(step),
            .has_write_ended = saver_.has_write_ended(),
            .next_counts = reader_.count_ahead(),
            .peak_bytes = {peak_resident_bytes()},
            .bytes_sent = {bytes_sent}};
  }

  // Returns the learning rate.
  double update(const Losses& losses) {
    const Index step = run_.position.step + 1;
    const double all = losses.loss + losses.auxiliary + losses.z;
    checks_.require_finite(std::accumulate(losses.mtp.begin(), losses.mtp.end(), all), "loss",
                           step);
    checks_.require_finite(losses.gradient_norm, "gradient", step);
    const double rate = learning_rate(run_.settings.lr, step, config_.steps, run_.position.rate);
    engine_.update(run_.settings.optimizer.at(step, rate, losses.gradient_norm));
    rebalance_routers(engine_, losses.loads, config_.bias_rate);
    run_.position.step = step;
    if (losses.targets > 0) run_.position.divergence.note(step, losses.loss, config_.max_loss_rise);
    return rate;
  }

  // Whether the ranks have no more to do together before the next step. Agreeing costs one process
  // nothing, and before a first step the clock did not know how long one takes.
  bool is_ordinary(const StepNews& news) const {
    return comm_.ranks() > 1 && run_.position.step > first_step_ + 1 && news.next_counts &&
           !news.ends_after && !news.is_time_to_save && !validator_.is_due() &&
           !checks_.wants_probe();
  }

  void end_alone(Step& step) {
    watch_load(step);
    write_metrics(step, std::nullopt);
    tell_user(step);
  }

  void end_together(Step& step) {
    std::optional<Losses> validation;
    try {
      watch_load(step);
      stops_.share_failure();
      validation = validator_.validate();
    } catch (...) {
      if (!is_shared_failure(comm_)) throw;
      write_metrics(step, std::nullopt);
      stops_.share_log_failure();
      saver_.save_unchecked();
      throw;
    }
    if (validation) validator_.note(*validation);
    write_metrics(step, validation);
    stops_.share_log_failure();
    saver_.saving_on_failure([&] { export_best(); });
    checks_.judge_high_loss(step.losses.loss);
    if (step.news.is_time_to_save) {
      run_.is_over() || step.news.ends_after ? checks_.check_and_save() : checks_.begin_save();
    }
    saver_.saving_on_failure([&] { tell_user(step); });
    stops_.ask_clock();
    stops_.agree();
  }

  void watch_load(const Step& step) {
    if (!comm_.is_rank0()) return;
    stops_.attempt([&] {
      if (const auto warning = load_monitor_.warning_after(step.report.step, step.losses.loads))
        log_.write(LogLevel::warning, *warning);
    });
  }

  void write_metrics(Step& step, const std::optional<Losses>& validation) {
    step.report.val_loss = loss_in(validation);
    step.report.seconds_left = run_.stops_early() ? 0 : timer_.seconds_left();
    const std::optional<Losses> start = std::exchange(start_validation_, {});
    const Losses& losses = step.losses;
    const StepDetails details{
        losses.z,
        step.seconds,
        losses.mtp,
        losses.loads,
        std::max(std::ranges::max(step.news.peak_bytes), peak_resident_bytes()),
        rank_parameters_,
        step.news.bytes_sent,
        loss_in(start),
        losses.metrics,
        prefixed("start_val_", start),
        prefixed("val_", validation)};
    stops_.log([&](MetricsLog& metrics) { metrics.append(step.report, details); });
  }

  void tell_user(const Step& step) {
    if (callbacks_.on_step && comm_.is_rank0())
      stops_.attempt([&] { callbacks_.on_step(step.report); });
    stops_.ask_user();
  }

  // A write in the background takes the spare room on the disk, and ends by changing the files that
  // frozen weights are copied from.
  void export_best() {
    if (!run_.has_new_best()) return;
    saver_.finish();
    run_.export_best(log_);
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

  Run& run_;
  const TrainCallbacks& callbacks_;
  const Log& log_;
  Engine& engine_;
  Communicator& comm_;
  const TrainerConfig& config_;
  const std::unique_ptr<const Objective> objective_;
  const Schedule schedule_;
  const Index first_step_, update_bytes_;
  LoadMonitor load_monitor_;
  StepTimer timer_;
  BatchReader reader_;
  Saver saver_;
  Stops stops_;
  DivergenceChecks checks_;
  Validator validator_;
  std::optional<Trace> trace_;
  std::vector<Index> rank_parameters_;
  std::optional<Losses> start_validation_;
};

}  // namespace

TrainResult train_run(Run run, const TrainCallbacks& callbacks, const Log& log, double started_at) {
  return Trainer(run, callbacks, log, started_at).train();
}

}  // namespace turnout
