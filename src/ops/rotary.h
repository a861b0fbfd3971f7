#pragma once

#include <span>

#include "ops/context.h"

// The rotary position embedding. Heads are [tokens, heads, head_dim].

namespace turnout {

/// Fills f32 [positions, 2 · frequencies] with each position's cosines, then its sines, all times
/// `amplitude`.
void fill_rotary_table(Context& context, std::span<const float> frequencies, float amplitude,
                       const Tensor& table);

/// RMSNorm over each head, if there is a weight, then the rotation of the head's two halves.
struct HeadRotation {
  Tensor weight;     // f32 [head_dim]
  Tensor table;      // From fill_rotary_table.
  Tensor positions;  // i64 [tokens], each a row of the table
  float epsilon = 0;
};

/// Each token's heads are contiguous. `out` may be `input`.
void rotate_heads_forward(Context& context, const HeadRotation& rotation, const Tensor& input,
                          const Tensor& out);
/// Overwrites `d_input`, which may be `d_out`. `d_weight` may be absent. `input` is read only if
/// there is a weight.
void rotate_heads_backward(Context& context, const HeadRotation& rotation, const Tensor& input,
                           const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                           Write write);

/// Which elements of a head turn together.
enum class Pairing : std::uint8_t { halves, neighbours };
enum class Turn : std::uint8_t { forward, back };

/// In place and with no norm, for the ends of wider heads. Turning back gives the gradient.
void rotate_in_place(Context& context, const HeadRotation& rotation, Pairing pairing, Turn turn,
                     const Tensor& heads);

}  // namespace turnout
