#pragma once

#include <cstdint>

#include "core/integers.h"

namespace turnout {

/// What an expert applies between its two projections: function(gate) · up if it is gated, as in
/// SwiGLU, and otherwise function(up).
struct Activation {
  enum class Function : std::uint8_t { silu, gelu, gelu_tanh, relu_squared };

  Function function = Function::silu;
  bool gated = true;

  /// The first projection's output is this many times the expert's width: gate and up, or up alone.
  Index sides() const { return gated ? 2 : 1; }
};

}  // namespace turnout
