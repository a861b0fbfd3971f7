#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/host_device.h"

// Adam's two moments in 16 bits, for the host and for GPU kernels. No scale is shared between
// elements, so the state is the same however a parameter is sharded. Both fields are small floats
// with 8 steps to an octave:
//   9 bits  square_mean, from 2^-62 to 3.75; the least code stands for 0
//   7 bits  mean / √square_mean, which Adam keeps near 1 or below: a sign, and a magnitude that is
//           stored plus 1/16, so that it runs from 0 to almost 15
// A step moves square_mean by less than its resolution, so an update rounds stochastically.

namespace turnout::moments {

constexpr int kDroppedBits = 20;  // Of an f32's 23 bits of fraction.
constexpr std::uint32_t kDitherMask = (1U << kDroppedBits) - 1, kNearest = 1U << (kDroppedBits - 1);
constexpr float kLeastSquare = 0x1p-62F, kRatioOffset = 0x1p-4F;
constexpr int kSquareShift = 7, kSignShift = 6, kMostSquare = 511, kMostRatio = 63;

constexpr float level_at(float least, int code) {
  return std::bit_cast<float>(std::bit_cast<std::int32_t>(least) + (code << kDroppedBits));
}

/// Rounds a value that is not negative down to a level, after adding `dither` of a step.
constexpr int code_of(float value, float least, int most, std::uint32_t dither) {
  const int code = (std::bit_cast<std::int32_t>(value) - std::bit_cast<std::int32_t>(least) +
                    static_cast<std::int32_t>(dither)) >>
                   kDroppedBits;
  return code < 0 ? 0 : code > most ? most : code;
}

TURNOUT_HOST_DEVICE float unit_of(std::uint16_t state) {
  return sqrtf(level_at(kLeastSquare, state >> kSquareShift));
}

constexpr float square_mean_of(std::uint16_t state) {
  const int code = state >> kSquareShift;
  return code == 0 ? 0 : level_at(kLeastSquare, code);
}

TURNOUT_HOST_DEVICE float mean_of(std::uint16_t state) {
  const float size = (level_at(kRatioOffset, state & kMostRatio) - kRatioOffset) * unit_of(state);
  return (state >> kSignShift & 1) != 0 ? -size : size;
}

/// A state with that second moment, and a mean of 0.
constexpr std::uint16_t with_square_mean(float square_mean, std::uint32_t dither = kNearest) {
  return static_cast<std::uint16_t>(code_of(square_mean, kLeastSquare, kMostSquare, dither)
                                    << kSquareShift);
}

/// Adds the first moment to what `with_square_mean` gave.
TURNOUT_HOST_DEVICE std::uint16_t with_mean(std::uint16_t state, float mean,
                                            std::uint32_t dither = kNearest) {
  const int ratio =
      code_of(fabsf(mean) / unit_of(state) + kRatioOffset, kRatioOffset, kMostRatio, dither);
  return static_cast<std::uint16_t>(state | std::bit_cast<std::uint32_t>(mean) >> 31 << kSignShift |
                                    ratio);
}

/// The state after an optimiser step. The dither is a hash of the step's number and of the state
/// before, so it needs no element's index, and is fresh at each step.
TURNOUT_HOST_DEVICE std::uint16_t updated(std::uint16_t before, float mean, float square_mean,
                                          std::uint32_t step) {
  std::uint32_t hash = (step * 0x9e3779b9U + before) * 0x2c1b3c6dU;
  hash = (hash ^ hash >> 15) * 0x297a2d39U;
  hash = (hash ^ hash >> 13) * 0x85ebca6bU;
  hash ^= hash >> 16;
  return with_mean(with_square_mean(square_mean, hash & kDitherMask), mean,
                   hash >> (32 - kDroppedBits));
}

}  // namespace turnout::moments
