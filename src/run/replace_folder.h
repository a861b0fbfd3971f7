#pragma once

#include "comm/collectives.h"
#include "io/files.h"

namespace turnout {

/// Collective and atomic. `fill` runs on every rank, and writes and syncs files in the folder that
/// it is given.
void replace_folder(Communicator& comm, const Path& path, FunctionRef<void(const Path&)> fill);

}  // namespace turnout
