#include "optim/optimizer.h"

#include <algorithm>
#include "ops/elementwise.h"
#include "ops/quantized_moments.h"

namespace turnout {
namespace {

constexpr FieldCodec kMeanCodec{moments::mean_of, [](std::uint16_t state, float mean) {
                                  return moments::with_mean(state, mean);
                                }};
constexpr FieldCodec kSquareMeanCodec{
    moments::square_mean_of,
    [](std::uint16_t, float square_mean) { return moments::with_square_mean(square_mean); }};

// `fill` takes no codes, but zero has the same bits in every type of their size.
Tensor as_bf16(const Tensor& codes) {
  return {codes.data(), DType::bf16, codes.shape(), codes.device()};
}

}  // namespace

AdamWStep AdamWConfig::at(Index step, double lr, double gradient_norm) const {
  const double scale = clip > 0 ? std::min(1.0, clip / (gradient_norm + 1e-6)) : 1;
  return {step, lr, beta1, beta2, eps, weight_decay, scale};
}

Index Optimizer::state_bytes_per_element(MomentType type) {
  return type == MomentType::f32 ? 2 * size_of(DType::f32) : size_of(DType::u16);
}

void Optimizer::add(Context& context, Arena& arena, const Parameters& parameters, MomentType type) {
  Group& group =
      groups_.emplace_back(Group{&context, arena.allocate("gradient norm", DType::f64, {1})});
  for (const Parameter& parameter : parameters.all()) {
    if (!parameter.gradient || parameter.backend != &context.backend()) continue;
    const auto allocate = [&](DType dtype, MomentType used_by) {
      return type == used_by ? arena.allocate(parameter.name, dtype, {parameter.owned.count})
                             : Tensor();
    };
    const bool is_rounded = parameter.value.dtype() != DType::f32;
    const AdamWTensors& own = group.tensors.emplace_back(AdamWTensors{
        .weight = parameter.master,
        .gradient = group.gradients.emplace_back(parameter.owned_part(parameter.gradient)),
        .mean = allocate(DType::f32, MomentType::f32),
        .square_mean = allocate(DType::f32, MomentType::f32),
        .rounded = is_rounded ? parameter.owned_part(parameter.value) : Tensor(),
        .decays = parameter.decays,
        .moments = allocate(DType::u16, MomentType::quantized)});
    const auto declare = [&](const char* suffix, const Tensor& plain, const FieldCodec& codec) {
      state_.push_back({parameter.name + suffix, &parameter, own.moments ? own.moments : plain,
                        own.moments ? std::optional(codec) : std::nullopt});
    };
    declare(".exp_avg", own.mean, kMeanCodec);
    declare(".exp_avg_sq", own.square_mean, kSquareMeanCodec);
  }
}

void Optimizer::reset() const {
  for (const Group& group : groups_) {
    for (const AdamWTensors& own : group.tensors) {
      fill(*group.context, own.moments ? as_bf16(own.moments) : own.mean, 0);
      if (own.square_mean) fill(*group.context, own.square_mean, 0);
    }
  }
}

std::vector<Tensor> Optimizer::gradient_squares() const {
  std::vector<Tensor> sums;
  for (const Group& group : groups_)
    sum_of_squares(*group.context, group.gradients, sums.emplace_back(group.squares));
  return sums;
}

void Optimizer::update(const AdamWStep& step) const {
  for (const Group& group : groups_) adamw_update(*group.context, group.tensors, step);
}

}  // namespace turnout
