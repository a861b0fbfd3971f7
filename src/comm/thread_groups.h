#pragma once

#include "comm/communicator.h"

// PeerGroups for ranks that are threads of one process. Making one is collective, and starting an
// exchange waits until the peers have started their sides.

namespace turnout {

/// For ranks on one GPU. A transfer is a copy between two events.
std::unique_ptr<PeerGroup> join_on_one_device(Communicator& comm);

/// For ranks that have a GPU each. NCCL's kernel spins until its peer's runs. A later CUDA call of
/// the same thread may wait for it while holding a lock of the whole process, as loading a module
/// does, and the peer's thread could then never launch.
std::unique_ptr<PeerGroup> launching_together(Communicator& comm, std::unique_ptr<PeerGroup> group);

}  // namespace turnout
