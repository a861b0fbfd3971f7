#pragma once

#include "comm/collectives.h"
#include "core/topology.h"

namespace turnout {

/// A rank's part of the machine that it shares with others.
struct HostShare {
  int threads;
  Index memory_bytes;
};

/// Divides the machine between its ranks, where one process alone would take `threads`. The memory
/// is the least of any rank's, so that all come to the same decisions.
HostShare share_of_host(Communicator& comm, int threads);

/// This rank's part of its usable CPUs, which it divides with the ranks that have the same ones.
CpuSet cpus_of_rank(Communicator& comm);

}  // namespace turnout
