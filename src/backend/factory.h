#pragma once

#include <string_view>
#include <vector>

#include "ops/context.h"
#include "ops/quant_format.h"

// Opens the CPU back end, for the code above this folder. gpus.h opens the CUDA back end.

namespace turnout {

/// Makes a CPU back end with the instruction set that TURNOUT_KERNEL names, or else the best one.
std::shared_ptr<Backend> cpu_backend();
/// `threads` of 0 means every usable core.
Context cpu_context(int threads = 0, Mode mode = Mode::real);

/// The number of cores that this process may use.
int default_thread_count();
/// From now on, runs on the OpenMP runtime that `library` uses, if that is loaded. Two runtimes in
/// one process would keep two pools of threads, each spinning while the other works.
void share_threads_with(const char* library);

/// The instruction sets that this build has and this processor can run, best first.
std::vector<std::string_view> runnable_instruction_sets();
/// The instruction set that `cpu_context` takes.
std::string_view chosen_instruction_set();

/// Quantises f32 `values` [rows, columns] to one of the formats of `quantize`, on a CPU context's
/// threads. `codes` and `scales` are as one expert's in QuantizedRows.
void quantize_rows(const Context& context, const QuantFormat& format, const Tensor& values,
                   const Tensor& codes, const Tensor& scales);

/// Measures the peak GFLOP/s of a CPU context's threads, with its instruction set's multiply-add
/// for `dtype` on registers alone. It shares no code with the kernels. Returns 0 for an instruction
/// set that has no such loop.
double measure_peak_gflops(const Context& context, DType dtype);

}  // namespace turnout
