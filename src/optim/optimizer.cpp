#include "optim/optimizer.h"

#include "ops/elementwise.h"

namespace turnout {

Optimizer::Optimizer(Arena& arena, const Parameters& parameters)
    : squares_(arena.allocate("gradient norm", DType::f64, {1})) {
  for (const Parameter& parameter : parameters.all()) {
    if (!parameter.gradient) continue;
    const auto moment = [&](const char* suffix) {
      const std::string name = parameter.name + suffix;
      const Tensor owned = arena.allocate(name, DType::f32, {parameter.owned.count});
      return moments_.emplace_back(StoredTensor{name, parameter.shape, &parameter, owned}).owned;
    };
    const bool is_rounded = parameter.value.dtype() != DType::f32;
    gradients_.push_back(parameter.owned_part(parameter.gradient));
    tensors_.push_back({parameter.master, gradients_.back(), moment(".exp_avg"),
                        moment(".exp_avg_sq"),
                        is_rounded ? parameter.owned_part(parameter.value) : Tensor(),
                        parameter.shape.ndim() >= 2});
  }
}

void Optimizer::reset(Context& context) const {
  for (const StoredTensor& moment : moments_) fill(context, moment.owned, 0);
}

Tensor Optimizer::gradient_squares(Context& context) const {
  sum_of_squares(context, gradients_, squares_);
  return squares_;
}

void Optimizer::update(Context& context, const AdamWStep& step) const {
  adamw_update(context, tensors_, step);
}

}  // namespace turnout
