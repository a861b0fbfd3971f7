#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <vector>

#include "kernels/cuda/gpu.h"

namespace turnout::cuda {
namespace {

class Emulator : public Backend {
 public:
  explicit Emulator(int architecture) : architecture_(architecture) {}

  const char* select(int /*device*/, DeviceFacts& facts) override {
    facts = {architecture_, 132, {&fault_}};
    return nullptr;
  }

  // Backwards, so that a step which leans on the order goes wrong.
  const char* run(const Step& step, void* /*stream*/) override {
    std::visit(
        [](const auto& each) {
          for (Index i = each.count() - 1; i >= 0; --i) each(i);
        },
        step);
    return nullptr;
  }

  const char* run(const ProductLaunch& launch, Scratch& scratch, void* /*stream*/) override {
    if (!uses(scratch)) return nullptr;
    const GroupProblems& problems = launch.problems;
    for (int group = 0; group < launch.groups; ++group) {
      const auto bits = [group](void* const* pointers) {
        return reinterpret_cast<std::uintptr_t>(pointers[group]);
      };
      if ((bits(problems.a) | bits(problems.b) | bits(problems.out)) % kPackBytes != 0)
        return "a group is misaligned";
      if (problems.shapes[3 * group + 2] <= 0) return "a group has no depth";
      multiply(launch, group);
    }
    return nullptr;
  }

  const char* run(const SortLaunch& sort, Scratch& scratch, void* /*stream*/) override {
    if (!uses(scratch)) return nullptr;
    std::vector<int> order(sort.count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {},
                             [&](int i) { return sort.keys[i] % (Index{1} << sort.bits); });
    std::ranges::transform(order, sort.sorted_keys, [&](int i) { return sort.keys[i]; });
    std::ranges::transform(order, sort.sorted_values, [&](int i) { return sort.values[i]; });
    return nullptr;
  }

 private:
  static bool uses(Scratch& scratch) {
    scratch.bytes = 1000;
    if (scratch.data != nullptr) std::fill_n(static_cast<char*>(scratch.data), scratch.bytes, -1);
    return scratch.data != nullptr;
  }

  static void multiply(const ProductLaunch& launch, int group) {
    const Product product = kInstances.at(launch.instance).product;
    const GroupProblems& problems = launch.problems;
    const std::int32_t* shape = problems.shapes + 3 * group;
    const auto *a = static_cast<const Bf16*>(problems.a[group]),
               *b = static_cast<const Bf16*>(problems.b[group]);
    for (Index i = 0; i < Index{shape[0]} * shape[1]; ++i) {
      const Index row = i / shape[1], column = i % shape[1],
                  at = row * problems.out_strides[group] + column;
      float sum = 0;
      for (Index k = 0; k < shape[2]; ++k) {
        sum += a[offset_in(a_runs_along_k(product), problems.a_strides[group], row, k)].widen() *
               b[offset_in(b_runs_along_k(product), problems.b_strides[group], column, k)].widen();
      }
      const auto result = [&](float before) {
        return launch.alpha * sum + (launch.beta == 0 ? 0 : launch.beta * before);
      };
      if (product == Product::weight_gradient_f32) {
        float& out = static_cast<float*>(problems.out[group])[at];
        out = result(out);
      } else {
        Bf16& out = static_cast<Bf16*>(problems.out[group])[at];
        out = Bf16::round(result(out.widen()));
      }
    }
  }

  int architecture_;
  Index fault_ = 0;
};

}  // namespace

Backend& emulator(int architecture) {
  static std::mutex mutex;
  static std::map<int, Emulator> all;
  const std::scoped_lock lock(mutex);
  return all.try_emplace(architecture, architecture).first->second;
}

}  // namespace turnout::cuda
