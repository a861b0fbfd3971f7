#pragma once

#include "core/function_ref.h"
#include "ops/context.h"

namespace turnout {

/// Runs body(task) for each task on a CPU context's threads, for work that is no kernel's, such as
/// reading files. If any throw, it rethrows the lowest one's error once all have ended, so that the
/// error does not depend on the threads.
void run_host_tasks(const Context& host, Index tasks, FunctionRef<void(Index)> body);

}  // namespace turnout
