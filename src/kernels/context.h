#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/arena.h"

namespace turnout {

namespace cpu {
struct Simd;
}
namespace cuda {
class Gpu;
}

/// What a kernel does with the values that its output already holds.
enum class Write : std::uint8_t { overwrite, accumulate };

/// Where and how kernels run. A context serves one caller at a time.
///
/// No kernel's result depends on the number of threads. On `Device::none` kernels check their
/// arguments, take their workspace, and compute nothing.
class Context {
 public:
  /// `threads` of 0 means every usable core. An empty `instruction_set` means the environment's
  /// TURNOUT_KERNEL, or else the best one.
  explicit Context(int threads = 0, Device device = Device::cpu,
                   std::string_view instruction_set = {});

  /// For the kernels that say that they run on a GPU. cuda::Gpu::run makes these.
  Context(const cuda::Gpu& gpu, Arena workspace);

  /// Null on the CPU.
  const cuda::Gpu* gpu() const { return gpu_; }
  int threads() const { return threads_; }
  void set_threads(int threads) { threads_ = threads; }
  Device device() const { return device_; }
  Arena& workspace() { return workspace_; }
  std::string_view instruction_set() const;
  const cpu::Simd& simd() const { return *simd_; }
  /// For tests: runs on kernels that no instruction set would choose.
  void use(const cpu::Simd& simd) { simd_ = &simd; }

 private:
  int threads_;
  Device device_;
  Arena workspace_;
  const cpu::Simd* simd_ = nullptr;
  const cuda::Gpu* gpu_ = nullptr;
};

/// Every usable core.
int default_thread_count();

/// The instruction sets that this build has and this processor can run, best first.
std::vector<std::string_view> runnable_instruction_sets();

}  // namespace turnout
