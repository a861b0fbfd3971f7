#pragma once

#include <map>

#include "comm/communicator.h"
#include "train/options.h"

// Ranks that were started with other settings, or that see other files, would compute nonsense.
// These are collective, and refuse by name what differs from rank 0's.

namespace turnout {

void require_same_facts(Communicator& comm, const std::map<std::string, std::string>& facts);

/// Paths may differ where content is compared.
void require_same_settings(Communicator& comm, Options options);

}  // namespace turnout
