#include <cxxabi.h>

#include <cstdlib>
#include <unordered_map>

#include "backend/cuda/device/own_kernels.h"
#include "backend/cuda/export.h"

namespace turnout::cuda {
namespace {

// The registry is filled while the library loads, and only read afterwards.
std::unordered_map<std::string_view, KernelEntry>& registry() {
  static auto* entries = new std::unordered_map<std::string_view, KernelEntry>;
  return *entries;
}

Failure in_kernel(const char* name, Failure cause) {
  if (cause == nullptr) return nullptr;
  char* demangled = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
  const Failure failure = device::within(demangled != nullptr ? demangled : name, cause);
  std::free(demangled);
  return failure;
}

// The limit on dynamic shared memory is per device. Raising it on every launch costs about as much
// as remembering that it was raised.
cudaError_t allow_shared_memory(const KernelEntry& entry) {
  constexpr int kDefaultLimit = 48 * 1024;
  if (entry.shared_bytes <= kDefaultLimit) return cudaSuccess;
  return cudaFuncSetAttribute(entry.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              entry.shared_bytes);
}

}  // namespace

void register_kernel(const KernelEntry& entry) { registry().emplace(entry.name, entry); }

Failure device::load_own_kernels() {
  for (const auto& [name, entry] : registry()) {
    cudaFuncAttributes attributes{};  // Asking for these loads a kernel.
    cudaError_t error = cudaFuncGetAttributes(&attributes, entry.function);
    if (error == cudaSuccess) error = allow_shared_memory(entry);
    if (error != cudaSuccess) return in_kernel(entry.name, failure_of(error));
  }
  return nullptr;
}

Failure device::launch_own_kernel(const KernelLaunch& kernel, cudaStream_t stream) {
  const auto found = registry().find(kernel.name);
  if (found == registry().end() || found->second.argument_bytes != kernel.argument_bytes) {
    return in_kernel(kernel.name, "libturnout_cuda.so is from other sources; build it again");
  }
  const KernelEntry& entry = found->second;
  cudaError_t error = allow_shared_memory(entry);
  if (error == cudaSuccess) {
    const dim3 grid(kernel.grid.x, kernel.grid.y, kernel.grid.z);
    void* arguments = const_cast<void*>(kernel.arguments);
    error = cudaLaunchKernel(entry.function, grid, dim3(entry.threads), &arguments,
                             entry.shared_bytes, stream);
  }
  return in_kernel(kernel.name, failure_of(error));
}

}  // namespace turnout::cuda
