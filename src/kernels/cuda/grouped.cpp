#include "core/error.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/kernels.h"

namespace turnout::cuda {
namespace {

// Each group's thread reads all the offsets.
constexpr Index kMostGroups = 4096;

GroupedMatrix cut_by_rows(std::string_view name, const Tensor& matrix) {
  const Index stride = pack_rows(name, matrix).stride * kPackElements;
  return {matrix.data<char>(), stride, 0, stride * size_of(DType::bf16)};
}

GroupedMatrix one_for_each_group(std::string_view name, const Tensor& stack) {
  require(
      stack.size(1) > 0 && stack.size(1) % kPackElements == 0,
      "{} has a width of {}; on a GPU, every width and LoRA rank must be a positive multiple of {}",
      name, stack.size(1), kPackElements);
  return {stack.data<char>(), aligned_stride(name, stack), stack.stride(0) * size_of(stack.dtype()),
          0};
}

struct GroupedCall {
  Product product;
  Index rows, m, n, k;  // The one that the groups cut is 0.
  GroupedMatrix a, b, out;
  float factor;
  Write write;
};

// Returns the offsets as they were taken, in workspace.
const Index* multiply(Context& context, const Tensor& offsets, const GroupedCall& call) {
  const Index groups = offsets.size(0) - 1;
  require(groups >= 1 && groups <= kMostGroups,
          "there are {} groups; on a GPU there must be from 1 to {}", groups, kMostGroups);
  require(std::max({call.rows, call.m, call.n, call.k}) < Index{1} << 31,
          "on a GPU, rows and widths must be below 2^31");
  const auto words = [&](Index count) {
    return context.workspace().allocate("gpu.groups", DType::i64, {count});
  };
  const GroupProblems problems{words(2 * groups).data<std::int32_t>(),
                               words(groups).data<void*>(),
                               words(groups).data<void*>(),
                               words(groups).data<void*>(),
                               words(groups).data<Index>(),
                               words(groups).data<Index>(),
                               words(groups).data<Index>()};
  auto* checked = words(groups + 1).data<Index>();
  const auto narrow = [](Index size) { return static_cast<std::int32_t>(size); };
  const Gpu& gpu = *context.gpu();
  gpu.launch(context, PlanProducts{offsets.data<Index>(), groups, call.rows,
                                   is_weight_gradient(call.product), narrow(call.m), narrow(call.n),
                                   narrow(call.k), call.a, call.b, call.out, problems, checked,
                                   gpu.fault()});
  if (call.rows == 0) return checked;
  gpu.launch(context, ProductLaunch{.instance = choose_instance(gpu.architecture(), call.product,
                                                                call.rows, groups),
                                    .groups = narrow(groups),
                                    .problems = problems,
                                    .alpha = call.factor,
                                    .beta = call.write == Write::accumulate ? 1.0F : 0.0F});
  return checked;
}

}  // namespace

void grouped_forward(Context& context, const RowSource& input, const Tensor& weights,
                     const Tensor& offsets, const Tensor& out, float factor, Write write) {
  require(weights.dtype() == DType::bf16, "the weights are {}; on a GPU they must be bf16",
          name_of(weights.dtype()));
  const Arena::Scope scope(context.workspace());
  const Tensor rows = gathered(context, input);
  const bool is_as_stored = weights.stride(2) == 1;
  const Index* checked =
      multiply(context, offsets,
               {is_as_stored ? Product::forward : Product::input_gradient, rows.size(0), 0,
                weights.size(1), weights.size(2), cut_by_rows("the input", rows),
                one_for_each_group("a weight", is_as_stored ? weights : weights.transposed()),
                cut_by_rows("the output", out), factor, write});
  if (write == Write::accumulate || context.device() == Device::none) return;
  context.gpu()->launch(context, ClearTail{pack_rows("the output", out), out.size(0),
                                           out.size(1) / kPackElements, checked + weights.size(0)});
}

void grouped_weight_gradient(Context& context, const RowSource& d_out, const RowSource& input,
                             const Tensor& offsets, const Tensor& d_weights, Write write) {
  const Arena::Scope scope(context.workspace());
  const Tensor left = gathered(context, d_out), right = gathered(context, input);
  const GroupedMatrix out = one_for_each_group("a weight's gradient", d_weights);
  const Index* checked = multiply(
      context, offsets,
      {d_weights.dtype() == DType::f32 ? Product::weight_gradient_f32 : Product::weight_gradient,
       left.size(0), left.size(1), right.size(1), 0, cut_by_rows("the output's gradient", left),
       cut_by_rows("the input", right), out, 1, write});
  if (write == Write::accumulate) return;
  const Index in_a_pack = kPackBytes / size_of(d_weights.dtype());
  context.gpu()->launch(context, ClearEmptyGroups{{d_weights.data<Pack>(), out.stride / in_a_pack},
                                                  d_weights.size(0),
                                                  out.group_bytes / kPackBytes,
                                                  d_weights.size(1),
                                                  d_weights.size(2) / in_a_pack,
                                                  checked});
}

}  // namespace turnout::cuda
