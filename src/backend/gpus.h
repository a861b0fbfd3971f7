#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/function_ref.h"
#include "ops/context.h"

// Opens the CUDA back end, for the code above this folder.

namespace turnout {

/// The emulator is in development builds only.
enum class GpuKind : std::uint8_t { cuda, emulator };

constexpr std::string_view name_of(GpuKind kind) {
  return kind == GpuKind::cuda ? "cuda" : "emulator";
}

/// Which fast kernels are on. Each has a fallback, called its plain kernel, which takes any type
/// and width, and runs where the fast one is off or does not apply.
struct FastKernels {
  bool dense = true;      // Dense GEMMs by cuBLASLt.
  bool grouped = true;    // Grouped GEMMs by CUTLASS.
  bool attention = true;  // Our FlashAttention on tensor cores.

  bool operator==(const FastKernels&) const = default;
};

struct FastKernelName {
  std::string_view name;  // The name that switches it off in TURNOUT_PLAIN_KERNELS.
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
  int reserved_sms = 0;  // The SMs that GEMMs leave free for communication.
  FastKernels fast{};
  /// If set, as to 80, that architecture's grouped GEMMs run in place of the GPU's own.
  int architecture = 0;
};

struct GpuInfo {
  std::string name;
  std::string uuid;  // In hexadecimal. It tells GPUs apart whatever CUDA_VISIBLE_DEVICES is.
  int architecture;
  Index total_bytes;
};

/// Returns at least one GPU, or throws an InputError that names what is missing: the library, a
/// driver or a GPU.
std::vector<GpuInfo> list_gpus(GpuKind kind);
/// The versions and paths of the driver and of the libraries that are loaded, a line each.
std::string gpu_library_versions(GpuKind kind);

/// Opens a GPU for this thread, and loads every kernel. `threads` is for what the host computes.
Context gpu_context(const GpuRequest& request, int threads);
/// The free memory on the GPU of a context that `gpu_context` made.
Index free_gpu_bytes(const Context& context);
/// Makes a dry-run context that needs no GPU, and assumes an H100.
Context nominal_gpu_context(const GpuRequest& request);

/// Runs kernels for a caller with its own stream and allocator, such as PyTorch. It calls `work`
/// twice: as a dry run, and then with the workspace that `allocate` gives. It first reports the
/// errors of earlier calls.
void run_on_stream(const GpuRequest& request, void* stream,
                   FunctionRef<void*(Index bytes)> allocate, FunctionRef<void(Context&)> work);
/// Throws an InputError if a kernel has met a bad id or offset. It does not wait.
void report_gpu_errors(const GpuRequest& request);

}  // namespace turnout
