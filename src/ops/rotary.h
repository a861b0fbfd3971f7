#pragma once

#include <span>

#include "ops/context.h"

// RoPE, the rotary position embedding, on heads of shape [tokens, heads, head_dim]. Pair i of a
// head's elements is rotated by the angle a = position · frequencies[i]:
//   (x, y) -> (x cos a - y sin a, y cos a + x sin a)

namespace turnout {

/// Fills f32 [positions, 2 · frequencies] with each position's cosines, then its sines, all times
/// `amplitude`.
void fill_rotary_table(Context& context, std::span<const float> frequencies, float amplitude,
                       const Tensor& table);

/// RMSNorm over each head (QK-norm) if there is a weight, and then RoPE, which pairs element i with
/// element i + head_dim / 2.
struct HeadRotation {
  Tensor weight;     // f32 [head_dim]
  Tensor table;      // f32 [positions, head_dim], from fill_rotary_table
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

/// Which elements RoPE pairs: i and i + head_dim / 2 (GPT-NeoX), or 2i and 2i + 1 (interleaved).
enum class Pairing : std::uint8_t { halves, neighbours };
enum class RopeDirection : std::uint8_t { forward, inverse };

/// RoPE in place and with no norm, for a slice of wider heads, as in MLA. RopeDirection::inverse
/// rotates by the opposite angle, which is the backward pass.
void rotate_in_place(Context& context, const HeadRotation& rotation, Pairing pairing,
                     RopeDirection direction, const Tensor& heads);

}  // namespace turnout
