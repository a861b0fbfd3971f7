// The library's `train`: it opens a run on its ranks, and hands it to the loop in trainer.cpp.

#include "comm/collectives.h"
#include "core/interruption.h"
#include "run/rank_consistency.h"
#include "train/trainer.h"

namespace turnout {
namespace {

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
  return run ? train_run(std::move(*run), callbacks, log_to(callbacks, comm), started_at)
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
