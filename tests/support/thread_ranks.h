#pragma once

#include <functional>

#include "comm/communicator.h"

namespace turnout::testing {

struct Network {
  double longest_delay = 0;  // Seconds. Each message takes a random part of it.
  Index largest_message = Index{1} << 30;
  std::function<void(Index rank)> on_progress{};  // Whenever a rank polls with nothing to wait for.
};

/// Runs `work` on so many threads as ranks, and rethrows the first error. As with MPI's large
/// messages, memory is read only once both ends have started, and as late as it may be.
void on_thread_ranks(Index ranks, const std::function<void(Communicator&)>& work,
                     const Network& network = {});

}  // namespace turnout::testing
