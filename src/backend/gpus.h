#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/function_ref.h"
#include "ops/context.h"

// The CUDA back end, for the code above this folder.

namespace turnout {

/// The emulator is in development builds only.
enum class GpuKind : std::uint8_t { cuda, emulator };

constexpr std::string_view name_of(GpuKind kind) {
  return kind == GpuKind::cuda ? "cuda" : "emulator";
}

/// Each has a plain kernel beside it, which takes any type and width, and runs where this is off.
struct FastKernels {
  bool dense = true;      // cuBLASLt.
  bool grouped = true;    // CUTLASS.
  bool attention = true;  // Ours, on tensor cores.

  bool operator==(const FastKernels&) const = default;
};

struct FastKernelName {
  std::string_view name;  // As the environment's TURNOUT_PLAIN_KERNELS lists it, to switch it off.
  bool FastKernels::* is_on;
  std::string_view description;
};

constexpr FastKernelName kFastKernelNames[] = {
    {"dense", &FastKernels::dense, "cuBLASLt"},
    {"grouped", &FastKernels::grouped, "CUTLASS"},
    {"attention", &FastKernels::attention, "on tensor cores"}};

struct GpuRequest {
  GpuKind kind = GpuKind::cuda;
  int index = 0;
  int reserved_sms = 0;  // Left to communication.
  FastKernels fast{};
  int architecture = 0;  // If set, as 80: take that one's grouped products, and not the GPU's own.
};

struct GpuInfo {
  std::string name;
  std::string uuid;  // In hexadecimal. It tells GPUs apart whatever CUDA_VISIBLE_DEVICES is.
  int architecture;
  Index total_bytes;
};

/// At least one. Throws an InputError that names what is missing: the library, a driver or a GPU.
std::vector<GpuInfo> list_gpus(GpuKind kind);
/// Of the driver and the libraries that are loaded, a line each.
std::string gpu_library_versions(GpuKind kind);

/// For this thread, with every kernel loaded. `threads` is for what the host computes.
Context gpu_context(const GpuRequest& request, int threads);
/// Of a context that `gpu_context` made.
Index free_gpu_bytes(const Context& context);
/// A dry run that needs no GPU: an H100 stands in.
Context nominal_gpu_context(const GpuRequest& request);

/// For a caller with its own stream and allocator. Calls `work` twice: as a dry run, and then with
/// the workspace that `allocate` gives. It first reports the faults of earlier calls.
void run_on_stream(const GpuRequest& request, void* stream,
                   FunctionRef<void*(Index bytes)> allocate, FunctionRef<void(Context&)> work);
/// Throws an InputError if a kernel has met a bad id or offset. It does not wait.
void report_gpu_faults(const GpuRequest& request);

}  // namespace turnout
