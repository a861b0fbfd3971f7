#include "bindings/kernel_call.h"

#include <optional>

#include "core/error.h"

namespace turnout::bindings {
namespace {

// Keeping the workspace spares small calls their page faults. A large call barely notices them,
// and its memory is better given back to the rest of the model.
constexpr Index kMostKeptWorkspace = Index{128} << 20;

DType dtype_of(const nb::ndarray<>& array) {
  constexpr nb::dlpack::dtype kBf16{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Bfloat), 16,
                                    1};
  if (array.dtype() == nb::dtype<float>()) return DType::f32;
  if (array.dtype() == kBf16) return DType::bf16;
  require(array.dtype() == nb::dtype<Index>(), "a tensor is not float32, bfloat16 or int64");
  return DType::i64;
}

}  // namespace

Tensor KernelCall::borrow(nb::handle capsule) {
  if (capsule.is_none()) return {};
  const auto& array = arrays_.emplace_back(nb::cast<nb::ndarray<>>(capsule, false));
  const std::size_t rank = array.ndim();
  require(array.device_type() == nb::device::cpu::value, "a tensor is not on the CPU");
  require(rank >= 1 && rank <= Shape::kMaxRank, "a tensor has {} axes", rank);
  return Tensor::strided(array.data(), dtype_of(array), {array.shape_ptr(), rank},
                         {array.stride_ptr(), rank});
}

Tensor KernelCall::borrow_output(nb::handle capsule) {
  const Tensor tensor = borrow(capsule);
  if (tensor) prefer_huge_pages(tensor.data(), tensor.bytes());
  return tensor;
}

void KernelCall::run(int threads, FunctionRef<void(Context&)> work) {
  const nb::gil_scoped_release released;
  thread_local std::optional<Context> context;
  if (!context) context.emplace(threads);
  context->set_threads(threads);
  context->workspace().clear();
  work(*context);
  if (context->workspace().peak_bytes() > kMostKeptWorkspace) context.reset();
}

}  // namespace turnout::bindings
