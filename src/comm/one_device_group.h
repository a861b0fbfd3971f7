#pragma once

#include "comm/communicator.h"

namespace turnout {

/// Collective, for ranks that are threads of one process on one GPU. A transfer is a copy between
/// two events, and starting one waits until the peer has started its side.
std::unique_ptr<PeerGroup> join_on_one_device(Communicator& comm);

}  // namespace turnout
