#pragma once

#include <type_traits>
#include <typeinfo>

#include "backend/cuda/simt.h"

// For .cu files, which list the kernels to build. nvcc compiles them for libturnout_cuda.so, and
// the host's compiler for the emulator.

namespace turnout::cuda {

struct KernelEntry {
  const char* name;  // Its struct's mangled name, by which the host asks for it.
  int threads, shared_bytes, argument_bytes;
#ifdef __CUDACC__
  const void* function;
#else
  void (*function)(const void* arguments, void* shared);
#endif
};

/// libturnout_cuda.so and the emulator each define this.
void register_kernel(const KernelEntry& entry);

/// The shared memory that a block may have on every GPU from sm_80 on. sm_86 and sm_89 have the
/// least.
constexpr int kMostSharedBytes = 99 * 1024;

template <class Kernel>
constexpr int shared_bytes_of() {
  if constexpr (requires { typename Kernel::Shared; }) {
    return sizeof(typename Kernel::Shared);
  } else {
    return 0;
  }
}

template <class Kernel>
TURNOUT_DEVICE void run_with_shared(const Kernel& kernel, [[maybe_unused]] void* shared) {
  if constexpr (shared_bytes_of<Kernel>() > 0) {
    kernel(*static_cast<typename Kernel::Shared*>(shared));
  } else {
    kernel();
  }
}

#ifdef __CUDACC__

template <class Kernel>
constexpr int blocks_per_sm_of() {
  if constexpr (requires { Kernel::kBlocksPerSm; }) {
    return Kernel::kBlocksPerSm;
  } else {
    return 1;
  }
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, blocks_per_sm_of<Kernel>())
    run_kernel(const __grid_constant__ Kernel kernel) {
  extern __shared__ __align__(128) char shared[];
  run_with_shared(kernel, shared);
}

#else

template <class Kernel>
void run_kernel(const void* arguments, void* shared) {
  run_with_shared(*static_cast<const Kernel*>(arguments), shared);
}

#endif

template <class Kernel>
void export_kernel() {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096);
  static_assert(Kernel::kThreads % simt::kWarp == 0 && Kernel::kThreads <= 1024);
  static_assert(shared_bytes_of<Kernel>() <= kMostSharedBytes);
  using Function = decltype(KernelEntry::function);
  register_kernel({typeid(Kernel).name(), Kernel::kThreads, shared_bytes_of<Kernel>(),
                   sizeof(Kernel), reinterpret_cast<Function>(&run_kernel<Kernel>)});
}

/// A static object of this type registers its kernels when the library is loaded.
template <class... Kernels>
struct Exported {
  Exported() noexcept { (export_kernel<Kernels>(), ...); }
};

}  // namespace turnout::cuda
