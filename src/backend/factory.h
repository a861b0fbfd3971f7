#pragma once

#include <string_view>
#include <vector>

#include "ops/context.h"

// The CPU back end, for the code above this folder. gpus.h opens the other.

namespace turnout {

/// Its instruction set is the environment's TURNOUT_KERNEL, or else the best one.
std::shared_ptr<Backend> cpu_backend();
/// `threads` of 0 means every usable core.
Context cpu_context(int threads = 0, Mode mode = Mode::real);

/// Every usable core.
int default_thread_count();
/// From now on, runs on the OpenMP runtime that `library` uses, if that is loaded. Two runtimes in
/// one process would keep two pools of threads, each spinning while the other works.
void share_threads_with(const char* library);

/// The instruction sets that this build has and this processor can run, best first.
std::vector<std::string_view> runnable_instruction_sets();
/// The one that `cpu_context` takes.
std::string_view chosen_instruction_set();

/// The most GFLOP/s that a CPU context's threads reach with its instruction set's multiply-add for
/// `dtype`, on registers alone. It shares no code with the kernels. 0 where there is no such loop.
double measure_ceiling(const Context& context, DType dtype);

}  // namespace turnout
