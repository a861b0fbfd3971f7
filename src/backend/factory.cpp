#include "backend/factory.h"

#include <fmt/ranges.h>

#include <cstdlib>

#include "backend/cpu/backend.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/simd/simd.h"
#include "core/error.h"

namespace turnout {
namespace {

const cpu::Simd& chosen_simd() {
  const char* chosen = std::getenv("TURNOUT_KERNEL");
  const std::string_view name = chosen != nullptr ? chosen : "";
  for (const cpu::Simd* simd : cpu::runnable_simd()) {
    if (name.empty() || simd->name == name) return *simd;
  }
  refuse("TURNOUT_KERNEL: this processor cannot run '{}'; choose from {}", name,
         fmt::join(runnable_instruction_sets(), ", "));
}

}  // namespace

std::shared_ptr<Backend> cpu_backend() { return std::make_shared<cpu::CpuBackend>(chosen_simd()); }

Context cpu_context(int threads, Mode mode) {
  return {cpu_backend(), threads > 0 ? threads : cpu::default_threads(), mode};
}

int default_thread_count() { return cpu::default_threads(); }

void share_threads_with(const char* library) { cpu::adopt_openmp_of(library); }

std::vector<std::string_view> runnable_instruction_sets() {
  std::vector<std::string_view> names;
  for (const cpu::Simd* simd : cpu::runnable_simd()) names.emplace_back(simd->name);
  return names;
}

std::string_view chosen_instruction_set() { return chosen_simd().name; }

}  // namespace turnout
