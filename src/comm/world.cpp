#include "comm/world.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "comm/launcher.h"
#include "comm/mpi_transport.h"
#include "core/error.h"

namespace turnout {
namespace {

Transport* joined = nullptr;

// Starting MPI waits for every rank, and cannot be interrupted. Only an exit makes the launcher end
// the others.
Transport* open_mpi_within(double seconds, Index rank) {
  const std::jthread watch([=](const std::stop_token& done) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    constexpr double kLongestWait = 1e9;  // The clock counts nanoseconds in 63 bits.
    std::condition_variable_any().wait_for(
        lock, done, std::chrono::duration<double>(std::min(seconds, kLongestWait)),
        [] { return false; });
    if (done.stop_requested()) return;
    const std::string line = fmt::format(
        "turnout: rank {}: starting MPI timed out after {} s; look for a rank that has not "
        "started or cannot be reached, or raise comm.timeout\n",
        rank, seconds);
    std::fputs(line.c_str(), stderr);
    std::_Exit(EXIT_FAILURE);
  });
  return open_mpi();
}

// The ranks' first exchange tells each whether any has already failed.
Transport* join(double timeout, const std::exception_ptr& failure) {
  const std::optional<Launch> launch = find_launch();
  if (!launch) {
    refuse_unknown_launcher();
    return nullptr;
  }
  const std::string started =
      fmt::format("{} says that {} processes were asked for", launch->variable, launch->tasks);
  Transport* transport = open_mpi_within(timeout, launch->rank);
  require(transport != nullptr,
          "{}, but this turnout was built without MPI, so each would work alone; start one "
          "process, or build libturnout_mpi.so for your MPI and name it in TURNOUT_MPI_MODULE",
          started);
  require(transport->ranks() == launch->tasks,
          "{}, but MPI finds {}, so each would work alone; start turnout with the mpirun of {}, "
          "or with 'srun --mpi={}' ('srun -n 1' for one process), or name a libturnout_mpi.so for "
          "this launcher's MPI in TURNOUT_MPI_MODULE",
          started, transport->ranks(), mpi_library(),
          mpi_library().starts_with("Open MPI") ? "pmix" : "pmi2");
  if (std::exchange(joined, transport) != nullptr) return transport;
  on_ranks(transport, [&](Communicator& comm) {
    collectively(comm, "starting", [&] {
      if (failure) std::rethrow_exception(failure);
    });
  });
  return transport;
}

}  // namespace

Transport* join_world(double timeout) { return join(timeout, nullptr); }

void rethrow_on_every_rank() {
  // comm.timeout is not known without the settings.
  constexpr double kSecondsToJoin = 120;
  const std::optional<Launch> launch = find_launch();
  if (launch && !launch->is_batch_script && !mpi_library().empty())
    join(kSecondsToJoin, std::current_exception());
  throw;
}

bool is_world_in_step() { return joined != nullptr && !joined->is_abandoned; }

}  // namespace turnout
