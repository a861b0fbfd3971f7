#pragma once

#include <map>

#include "comm/communicator.h"
#include "nn/purpose.h"
#include "settings/given.h"

// Bringing a command's ranks together. Those that were started with other settings, or that see
// other files, would compute nonsense, so what differs from rank 0's is refused by name. The
// checks are collective.

namespace turnout {

/// Runs `work` as each of the ranks that a launcher started. Without one, the ranks are threads,
/// one for each GPU that the mesh needs, and the caller's is rank 0.
void on_run_ranks(const Settings& settings, Purpose purpose, FunctionRef<void(Communicator&)> work);

void require_same_facts(Communicator& comm, const std::map<std::string, std::string>& facts);

/// Paths may differ where the contents are compared instead.
void require_same_settings(Communicator& comm, GivenSettings given);

}  // namespace turnout
