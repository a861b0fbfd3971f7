#pragma once

#include <cstdint>

#include "core/integers.h"

namespace turnout {

/// What an expert does between its two projections: function(gate) · up, or if it is not gated,
/// function(up).
struct Activation {
  enum class Function : std::uint8_t { silu, gelu, gelu_tanh, relu_squared };

  Function function = Function::silu;
  bool gated = true;

  /// Pre-activations for each activation.
  Index sides() const { return gated ? 2 : 1; }
};

}  // namespace turnout
