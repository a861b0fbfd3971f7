#include "kernels/context.h"

#include <fmt/ranges.h>

#include <cstdlib>

#include "core/error.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd/simd.h"

namespace turnout {
namespace {

const cpu::Simd* find_kernels(std::string_view name) {
  const char* chosen = std::getenv("TURNOUT_KERNEL");
  if (name.empty() && chosen != nullptr) name = chosen;
  for (const cpu::Simd* simd : cpu::runnable_simd()) {
    if (name.empty() || simd->name == name) return simd;
  }
  refuse("TURNOUT_KERNEL: this processor cannot run '{}'; choose from {}", name,
         fmt::join(runnable_instruction_sets(), ", "));
}

}  // namespace

Context::Context(int threads, Device device, std::string_view instruction_set)
    : threads_(threads > 0 ? threads : cpu::default_threads()),
      device_(device),
      workspace_(device),
      simd_(find_kernels(instruction_set)) {}

Context::Context(const cuda::Gpu& gpu, Arena workspace)
    : threads_(1), device_(workspace.device()), workspace_(std::move(workspace)), gpu_(&gpu) {}

std::string_view Context::instruction_set() const { return simd_->name; }

int default_thread_count() { return cpu::default_threads(); }

std::vector<std::string_view> runnable_instruction_sets() {
  std::vector<std::string_view> names;
  for (const cpu::Simd* simd : cpu::runnable_simd()) names.emplace_back(simd->name);
  return names;
}

}  // namespace turnout
