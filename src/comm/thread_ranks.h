#pragma once

#include "comm/transport.h"
#include "core/function_ref.h"

namespace turnout {

/// Runs `work` on `ranks` threads, with rank 0 on the caller's, and rethrows the first error. After
/// an error, the others' transfers throw. A message is copied once both ends have started it.
void run_on_threads(Index ranks, FunctionRef<void(Transport&)> work);

}  // namespace turnout
