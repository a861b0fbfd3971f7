#pragma once

#include <map>

#include "comm/communicator.h"
#include "train/options.h"

// Bringing a command's ranks together. Those that were started with other settings, or that see
// other files, would compute nonsense, so what differs from rank 0's is refused by name. All of
// these are collective.

namespace turnout {

/// `join_world`, within the settings' `comm.timeout`. Bad settings are left for the ranks to refuse
/// together.
Transport* join_ranks(const Settings& settings);

void require_same_facts(Communicator& comm, const std::map<std::string, std::string>& facts);

/// Paths may differ where content is compared.
void require_same_settings(Communicator& comm, Options options);

}  // namespace turnout
