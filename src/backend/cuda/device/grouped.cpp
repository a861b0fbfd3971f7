#include "backend/cuda/device/grouped.h"

#include <algorithm>

#include "backend/cuda/gemm/instances.h"

namespace turnout::cuda::device {
namespace {

constinit std::array<BuiltInstance, kInstances.size()> built{};

// Returns null if this build leaves the instance out.
const BuiltInstance* find_instance(int number) {
  const bool is_built = number >= 0 && number < std::ssize(built) && built[number].run != nullptr;
  return is_built ? &built[number] : nullptr;
}

Failure in_instance(int number, Failure cause) {
  return cause == nullptr ? nullptr : within("CUTLASS " + std::to_string(number), cause);
}

}  // namespace

void register_instance(int number, const BuiltInstance& instance) { built.at(number) = instance; }

bool instances_agree_on_layouts() {
  return std::ranges::all_of(built, [](const BuiltInstance& instance) {
    return instance.run == nullptr || instance.agrees_on_layouts();
  });
}

Failure load_instances(int architecture) {
  const int chosen =
      kInstances.at(choose_instance(architecture, GemmKind::forward, 1, 1, 1)).architecture;
  for (int number = 0; number < std::ssize(kInstances); ++number) {
    if (kInstances[number].architecture != chosen) continue;
    const BuiltInstance* instance = find_instance(number);
    if (instance == nullptr) return missing_code();
    if (const Failure failure = failure_of(instance->load())) return in_instance(number, failure);
  }
  return nullptr;
}

Failure run_grouped(const GroupedGemm& gemm, Scratch scratch, cudaStream_t stream) {
  const BuiltInstance* instance = find_instance(gemm.instance);
  if (instance == nullptr) return in_instance(gemm.instance, missing_code());
  Failure failure = instance->check(gemm, scratch);
  if (failure == nullptr) failure = instance->run(gemm, scratch, stream);
  return in_instance(gemm.instance, failure);
}

}  // namespace turnout::cuda::device
