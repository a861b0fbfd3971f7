#include "train/optimizer.h"

#include <algorithm>
#include <cmath>

#include "kernels/elementwise.h"

namespace turnout {

Optimizer::Optimizer(Arena& arena, const Parameters& parameters) {
  for (const Parameter& parameter : parameters.all()) {
    if (!parameter.gradient) continue;
    const auto moment = [&](const char* suffix) {
      const std::string name = parameter.name + suffix;
      moments_.push_back({name, arena.allocate(name, DType::f32, parameter.shape)});
      return moments_.back().tensor;
    };
    tensors_.push_back({parameter.master, parameter.gradient, moment(".exp_avg"),
                        moment(".exp_avg_sq"), parameter.rounded, parameter.shape.rank() >= 2});
    gradients_.push_back(parameter.gradient);
  }
}

void Optimizer::reset(Context& context) const {
  for (const NamedTensor& moment : moments_) fill(context, moment.tensor, 0);
}

double Optimizer::gradient_norm(Context& context) const {
  return std::sqrt(sum_of_squares(context, gradients_));
}

void Optimizer::update(Context& context, const OptimizerOptions& options, Index step,
                       double learning_rate, double gradient_norm) const {
  const double clipped = std::min(1.0, options.clip / (gradient_norm + 1e-6));
  adamw_update(context, tensors_,
               {step, learning_rate, options.beta1, options.beta2, options.eps,
                options.weight_decay, options.clip > 0 ? clipped : 1});
}

}  // namespace turnout
