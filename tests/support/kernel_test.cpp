#include "support/kernel_test.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/elementwise.h"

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
    cases.push_back({name + "_f32", *simd, DType::f32});
    cases.push_back({name + "_bf16", *simd, DType::bf16});
    if (simd->has_pair_instruction) continue;
    cases.push_back({name + "_emulated_pairs", *simd, DType::bf16});
    cases.back().simd.has_pair_instruction = true;
  }
  return cases;
}

void PrintTo(const KernelCase& kernel_case, std::ostream* out) { *out << kernel_case.name; }

KernelTest::KernelTest() {
  context.use(GetParam().simd);
  context.workspace().poison();
  arena.poison();
}

Index KernelTest::between(Index lowest, Index highest) {
  return lowest +
         static_cast<Index>(RandomStream(1, 0, "size").bits(draws_++) % (highest - lowest + 1));
}

Tensor KernelTest::random(const Shape& shape, DType type, float deviation) {
  const Tensor tensor = empty(shape, type);
  fill_normal(context, tensor, RandomStream(1, draws_++, "values"), deviation);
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

void KernelTest::run_on_any_threads(const std::vector<Tensor>& outputs,
                                    const std::function<void(Context&)>& kernel) {
  const std::vector<std::string> before = bytes_of(outputs);
  std::vector<std::string> on_one_thread;
  for (const int threads : {1, 2, 3}) {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      std::memcpy(outputs[i].data(), before[i].data(), before[i].size());
    }
    Context own(threads);
    own.use(GetParam().simd);
    own.workspace().poison();
    kernel(own);
    if (threads == 1) on_one_thread = bytes_of(outputs);
    EXPECT_TRUE(bytes_of(outputs) == on_one_thread) << threads << " threads gave other bits";
  }
}

}  // namespace turnout::testing
