#pragma once

#include <cstdint>

namespace turnout {

/// One AdamW step's constants, with g the gradient times gradient_scale:
///   mean = beta1 · mean + gain1 · g;  square_mean = beta2 · square_mean + gain2 · g²
///   weight = decay · weight - step_size · mean / (correction2 · √square_mean + epsilon)
struct AdamWFactors {
  float gradient_scale, beta1, gain1, beta2, gain2, decay, step_size, correction2, epsilon;
  std::uint32_t step;  // Seeds the rounding of quantised moments.
};

}  // namespace turnout
