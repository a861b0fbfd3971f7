#include "onednn.h"

#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>
#include <unordered_map>

namespace turnout::bench {
namespace {

dnnl::memory wrap(const dnnl::engine& engine, const Tensor& matrix) {
  using Type = dnnl::memory::data_type;
  const dnnl::memory::desc layout({matrix.size(0), matrix.size(1)},
                                  matrix.dtype() == DType::bf16 ? Type::bf16 : Type::f32,
                                  {matrix.stride(0), matrix.stride(1)});
  return {layout, engine, matrix.data()};
}

}  // namespace

std::function<void()> prepare_onednn(const std::vector<DenseProduct>& products) {
  struct Call {
    dnnl::matmul primitive;
    std::unordered_map<int, dnnl::memory> arguments;
  };
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  std::vector<Call> calls;
  for (const DenseProduct& product : products) {
    if (product.left.elements() == 0) continue;
    const dnnl::memory left = wrap(engine, product.left);
    const dnnl::memory right = wrap(engine, product.right);
    const dnnl::memory out = wrap(engine, product.out);
    const dnnl::matmul::primitive_desc choice(engine, left.get_desc(), right.get_desc(),
                                              out.get_desc(), {}, true);
    if (!choice || std::string_view(choice.impl_info_str()).starts_with("ref")) return {};
    calls.push_back({dnnl::matmul(choice),
                     {{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}, {DNNL_ARG_DST, out}}});
  }
  return [calls, stream = dnnl::stream(engine)]() mutable {
    for (const Call& call : calls) call.primitive.execute(stream, call.arguments);
    stream.wait();
  };
}

}  // namespace turnout::bench
