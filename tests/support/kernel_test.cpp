#include "support/kernel_test.h"
#include "backend/cpu/parallel.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "backend/cpu/backend.h"
#include "ops/elementwise.h"

namespace turnout::testing {
namespace {

std::vector<std::string> bytes_of(const std::vector<Tensor>& tensors) {
  std::vector<std::string> bytes;
  bytes.reserve(tensors.size());
  for (const Tensor& tensor : tensors) bytes.emplace_back(tensor.data<char>(), tensor.bytes());
  return bytes;
}

}  // namespace

std::vector<KernelCase> kernel_cases() {
  std::vector<KernelCase> cases;
  for (const cpu::Simd* simd : cpu::runnable_simd()) {
    std::string name = simd->name;
    std::ranges::replace(name, '-', '_');
    cases.push_back({name + "_f32", DType::f32, *simd});
    cases.push_back({name + "_bf16", DType::bf16, *simd});
    if (simd->has_pair_instruction) continue;
    cases.push_back({name + "_emulated_pairs", DType::bf16, *simd});
    cases.back().simd->has_pair_instruction = true;
  }
  constexpr FastKernels kPlain{false, false, false};
  cases.push_back({"gpu_f32", DType::f32, {}, kPlain});
  cases.push_back({"gpu_bf16_plain", DType::bf16, {}, kPlain});
  cases.push_back({"gpu_bf16_fast", DType::bf16});
  return cases;
}

Context emulated_context(const std::string& options, const GpuRequest& request) {
  setenv("TURNOUT_EMULATOR", options.c_str(), 1);
  GpuRequest emulated = request;
  emulated.kind = GpuKind::emulator;
  return gpu_context(emulated, 1);
}

Context KernelTest::new_context(int threads) {
  const KernelCase& chosen = GetParam();
  if (chosen.simd) return {std::make_shared<cpu::CpuBackend>(*chosen.simd), threads};
  return emulated_context("order=early,protect=0,reversed=" + std::to_string(threads % 2),
                          {.fast = chosen.fast});
}

void PrintTo(const KernelCase& kernel_case, std::ostream* out) { *out << kernel_case.name; }

KernelTest::KernelTest() {
  context.workspace().poison();
  arena.poison();
}

Index KernelTest::between(Index lowest, Index highest) {
  return lowest +
         static_cast<Index>(CounterRng(1, 0, "size").bits(draws_++) % (highest - lowest + 1));
}

Tensor KernelTest::random(const Shape& shape, DType type, float deviation) {
  const Tensor tensor = empty(shape, type);
  fill_normal(context, tensor, CounterRng(1, draws_++, "values"), deviation);
  return tensor;
}

Tensor KernelTest::integers(const std::vector<Index>& values) {
  const Tensor tensor = empty({std::ssize(values)}, DType::i64);
  std::ranges::copy(values, tensor.data<Index>());
  return tensor;
}

Tensor KernelTest::random_integers(Index count, Index lowest, Index highest) {
  std::vector<Index> values(count);
  for (Index& value : values) value = between(lowest, highest);
  return integers(values);
}

Tensor KernelTest::offsets_of(const std::vector<Index>& sizes) {
  std::vector<Index> offsets(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), offsets.begin() + 1);
  return integers(offsets);
}

namespace {

void run_backwards(const cpu::Place& /*place*/, Index tasks, FunctionRef<void(Index)> run) {
  while (tasks > 0) run(--tasks);
}

}  // namespace

void KernelTest::run_on_any_threads(const std::vector<Tensor>& outputs,
                                    const std::function<void(Context&)>& kernel) {
  const std::vector<std::string> before = bytes_of(outputs);
  std::vector<std::string> on_one_thread;
  constexpr int kMany = 64;
  for (const int threads : is_on_gpu() ? std::vector{1, 2} : std::vector{1, 3, kMany}) {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      std::memcpy(outputs[i].data(), before[i].data(), before[i].size());
    }
    Context own = new_context(threads);
    threads == kMany ? cpu::set_region_runner(run_backwards) : own.workspace().poison();
    kernel(own);
    cpu::set_region_runner(nullptr);
    own.backend().synchronize();
    if (threads == 1) on_one_thread = bytes_of(outputs);
    EXPECT_TRUE(bytes_of(outputs) == on_one_thread) << threads << " threads gave other bits";
  }
}

}  // namespace turnout::testing
