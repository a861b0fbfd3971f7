#include "optim/optimizer.h"

#include <algorithm>
#include "ops/elementwise.h"

namespace turnout {

AdamWStep AdamWConfig::at(Index step, double lr, double gradient_norm) const {
  const double scale = clip > 0 ? std::min(1.0, clip / (gradient_norm + 1e-6)) : 1;
  return {step, lr, beta1, beta2, eps, weight_decay, scale};
}

Index Optimizer::state_bytes_per_element() {
  Index bytes = 0;
  for (const StateSpec& each : kState) bytes += size_of(each.dtype);
  return bytes;
}

Optimizer::Optimizer(Arena& arena, const Parameters& parameters)
    : squares_(arena.allocate("gradient norm", DType::f64, {1})) {
  for (const Parameter& parameter : parameters.all()) {
    if (!parameter.gradient) continue;
    for (const auto& [suffix, dtype] : kState) {
      const std::string name = parameter.name + suffix;
      state_.push_back({name, &parameter, arena.allocate(name, dtype, {parameter.owned.count})});
    }
    const auto moments = std::span(state_).last<kState.size()>();
    const bool is_rounded = parameter.value.dtype() != DType::f32;
    gradients_.push_back(parameter.owned_part(parameter.gradient));
    tensors_.push_back({parameter.master, gradients_.back(), moments[0].owned, moments[1].owned,
                        is_rounded ? parameter.owned_part(parameter.value) : Tensor(),
                        parameter.decays});
  }
}

void Optimizer::reset(Context& context) const {
  for (const State& each : state_) fill(context, each.owned, 0);
}

Tensor Optimizer::gradient_squares(Context& context) const {
  sum_of_squares(context, gradients_, squares_);
  return squares_;
}

void Optimizer::update(Context& context, const AdamWStep& step) const {
  adamw_update(context, tensors_, step);
}

}  // namespace turnout
