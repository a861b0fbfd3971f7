#pragma once

#include "comm/communicator.h"

// PeerGroups for ranks that are threads of one process. Making one is collective, and starting an
// exchange waits until the peers have started their sides.

namespace turnout {

/// A group for ranks that share one GPU. A transfer is a device copy, ordered by two events.
std::unique_ptr<PeerGroup> join_on_one_device(Communicator& comm);

/// Wraps the NCCL group of ranks that have a GPU each, so that no rank goes on until its peers have
/// launched. NCCL's kernel spins until its peer's runs. A later CUDA call of the same thread may
/// wait for it while holding a lock of the whole process, as loading a module does, and the peer's
/// thread could then never launch.
std::unique_ptr<PeerGroup> launching_together(Communicator& comm, std::unique_ptr<PeerGroup> group);

}  // namespace turnout
