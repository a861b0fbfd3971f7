#pragma once

#include <cstdint>

#include <cmath>
#include "core/integers.h"

namespace turnout {

/// What an expert applies between its two projections: function(gate) · up if it is gated, as in
/// SwiGLU, and otherwise function(up).
struct Activation {
  /// `quick_gelu` is x · sigmoid(1.702 x).
  enum class Function : std::uint8_t { silu, gelu, gelu_tanh, relu_squared, quick_gelu };

  Function function = Function::silu;
  bool gated = true;
  /// As in gpt-oss, a gated activation is function(min(gate, limit)) · (clamp(up, ±limit) +
  /// up_offset).
  float limit = INFINITY, up_offset = 0;
  /// The first projection's outputs alternate between gate and up, where otherwise the gate's come
  /// first.
  bool is_interleaved = false;

  bool is_clamped() const { return limit < INFINITY || up_offset != 0; }
  bool operator==(const Activation&) const = default;

  /// The first projection's output is this many times the expert's width: gate and up, or up alone.
  Index sides() const { return gated ? 2 : 1; }
};

/// gpt-oss's.
constexpr Activation kClampedSwiGlu{Activation::Function::quick_gelu, true, 7, 1, true};

}  // namespace turnout
