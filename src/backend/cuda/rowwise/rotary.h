#pragma once

#include "backend/cuda/rowwise/heads.h"
#include "backend/cuda/rowwise/packs.h"

// RoPE, and the RMSNorm of each head before it. A team of neighbouring lanes shares a head, and
// each lane takes the same columns of both halves, so an output may be an input.
//
// With `kIsRegular`, heads are bf16, and every half is aligned and has whole packs. The loads then
// have no branches between them, so a thread has them all in flight at once.

namespace turnout::cuda {

/// The same columns of a head's two halves.
struct PackPair {
  Pack x, y;
};

TURNOUT_DEVICE PackPair pair_times(const PackPair& a, const PackPair& b) {
  return {packs::times(a.x, b.x), packs::times(a.y, b.y)};
}
TURNOUT_DEVICE PackPair pair_times(const PackPair& a, float factor) {
  return {packs::times(a.x, factor), packs::times(a.y, factor)};
}
TURNOUT_DEVICE float pair_dot(const PackPair& a, const PackPair& b) {
  return packs::dot(a.x, b.x) + packs::dot(a.y, b.y);
}

/// A matrix, or heads, cut in two along the last axis.
template <bool kIsRegular, bool kIsBf16>
struct Halves {
  StridedHeads x, y;

  static TURNOUT_DEVICE Rows rows(StridedHeads half, int head) {
    if constexpr (kIsRegular) {
      half.first = {half.first.data, half.first.stride, Index{1} << 40, kIsBf16, true};
    }
    return half[head];
  }
  TURNOUT_DEVICE PackPair load(Index row, int head, int column) const {
    return {rows(x, head).load(row, column), rows(y, head).load(row, column)};
  }
  TURNOUT_DEVICE void write(Index row, int head, int column, const PackPair& pair,
                            bool accumulates = false) const {
    rows(x, head).write(row, column, pair.x, accumulates);
    rows(y, head).write(row, column, pair.y, accumulates);
  }
};

struct RotaryPositions {
  const Index* of_tokens;
  Index limit;
  ErrorFlag error_flag;

  /// Returns the token's position, or raises the error flag and returns -1 if it is outside the
  /// table.
  TURNOUT_DEVICE Index operator[](Index token) const {
    const Index position = of_tokens[token];
    if (position >= 0 && position < limit) return position;
    error_flag.raise(ErrorFlag::kRow, position);
    return -1;
  }
};

/// What the forward and backward kernels share. An item is one head of one token.
template <bool kIsRegular>
struct HeadTurner {
  static constexpr int kThreads = 128;

  Halves<kIsRegular, false> table, weight;  // `weight` may be absent.
  RotaryPositions positions;
  int items, heads, half;
  int lane_bits;  // A head has 2^lane_bits lanes, at most a warp.
  float epsilon;

  TURNOUT_DEVICE Index team() const {
    return (Index{simt::block_x()} * kThreads + simt::thread()) >> lane_bits;
  }
  TURNOUT_DEVICE int first_column() const {
    return (simt::thread() & ((1 << lane_bits) - 1)) * kPackElements;
  }
  TURNOUT_DEVICE int step() const { return kPackElements << lane_bits; }

  /// The mean over a head's elements, from each lane's partial sum.
  TURNOUT_DEVICE float mean(float sum) const {
    for (int mask = 1 << lane_bits >> 1; mask > 0; mask /= 2) sum += simt::shuffle_xor(sum, mask);
    return sum / static_cast<float>(2 * half);
  }

  /// (x, y) -> (x cos - y sin, y cos + x sin), by the position's angles times `sign`.
  TURNOUT_DEVICE PackPair turned(const PackPair& pair, Index position, int column,
                                 float sign) const {
    const PackPair angles = position < 0 ? PackPair{} : table.load(position, 0, column);
    const Pack cosine = angles.x, sine = packs::times(angles.y, sign);
    return {packs::each([&](int i) { return pair.x[i] * cosine[i] - pair.y[i] * sine[i]; }),
            packs::each([&](int i) { return pair.y[i] * cosine[i] + pair.x[i] * sine[i]; })};
  }
};

/// A team takes one item. With no weight and a `sign` of -1, this is its own backward pass.
template <bool kIsRegular>
struct RotateHalves {
  static constexpr int kThreads = HeadTurner<kIsRegular>::kThreads, kBlocksPerSm = 6;

  HeadTurner<kIsRegular> turner;
  Halves<kIsRegular, true> input, out;
  float sign;

  TURNOUT_DEVICE void operator()() const {
    // A team past the end has no columns, but still takes part in the shuffles.
    const bool is_live = turner.team() < turner.items;
    const int item = is_live ? static_cast<int>(turner.team()) : 0, end = is_live ? turner.half : 0;
    const int token = item / turner.heads, head = item % turner.heads;
    const Index position = turner.positions[token];
    const bool has_norm = turner.weight.x.first.data != nullptr;
    float inverse_rms = 1;
    if (has_norm) {
      float squares = 0;
      for (int column = turner.first_column(); column < end; column += turner.step()) {
        const PackPair pair = input.load(token, head, column);
        squares += pair_dot(pair, pair);
      }
      inverse_rms = 1 / sqrtf(turner.mean(squares) + turner.epsilon);
    }
    for (int column = turner.first_column(); column < end; column += turner.step()) {
      PackPair pair = input.load(token, head, column);
      if (has_norm) {
        pair = pair_times(pair_times(pair, inverse_rms), turner.weight.load(0, 0, column));
      }
      out.write(token, head, column, turner.turned(pair, position, column, sign));
    }
  }
};

/// The gradient through the rotation and the norm. With d the gradient turned back, g = d · weight
/// and unit = input · inverse_rms:
///   d_input = inverse_rms · (g - unit · mean(g · unit));  d_weight = Σ d · unit
/// A team takes a run of items, and sums their share of d_weight in its own row of `partials`.
template <bool kIsRegular>
struct RotateHalvesBackward {
  static constexpr int kThreads = HeadTurner<kIsRegular>::kThreads, kBlocksPerSm = 4;
  static constexpr int kRun = 16;

  HeadTurner<kIsRegular> turner;
  Halves<kIsRegular, true> input, d_out, d_input;
  Halves<kIsRegular, false> partials;  // May be absent.

  TURNOUT_DEVICE void operator()() const {
    const Index first = turner.team() * kRun;
    /// Accumulates this lane's first columns, which up to a head_dim of 512 are all that it has.
    PackPair d_weight{};
    for (int i = 0; i < kRun; ++i) {
      const bool is_live = first + i < turner.items;
      if (simt::ballot(is_live) == 0) break;
      take_item(is_live ? static_cast<int>(first + i) : 0, is_live ? turner.half : 0, d_weight);
    }
    if (has_partials() && first < turner.items && turner.first_column() < turner.half) {
      partials.write(turner.team(), 0, turner.first_column(), d_weight);
    }
  }

  TURNOUT_DEVICE bool has_partials() const { return partials.x.first.data != nullptr; }

  TURNOUT_DEVICE void take_item(int item, int end, PackPair& d_weight) const {
    const int token = item / turner.heads, head = item % turner.heads;
    const Index position = turner.positions[token];
    float squares = 0, along = 0;
    for (int column = turner.first_column(); column < end; column += turner.step()) {
      const PackPair pair = input.load(token, head, column);
      const PackPair d = turner.turned(d_out.load(token, head, column), position, column, -1);
      squares += pair_dot(pair, pair);
      along += pair_dot(pair_times(d, turner.weight.load(0, 0, column)), pair);
    }
    const float inverse_rms = 1 / sqrtf(turner.mean(squares) + turner.epsilon);
    const float radial = turner.mean(along) * inverse_rms;
    for (int column = turner.first_column(); column < end; column += turner.step()) {
      const PackPair unit = pair_times(input.load(token, head, column), inverse_rms);
      const PackPair d = turner.turned(d_out.load(token, head, column), position, column, -1);
      const PackPair g = pair_times(d, turner.weight.load(0, 0, column)),
                     term = pair_times(d, unit);
      d_input.write(
          token, head, column,
          {packs::each([&](int i) { return (g.x[i] - unit.x[i] * radial) * inverse_rms; }),
           packs::each([&](int i) { return (g.y[i] - unit.y[i] * radial) * inverse_rms; })});
      if (column == turner.first_column()) {
        d_weight = {packs::plus(d_weight.x, term.x), packs::plus(d_weight.y, term.y)};
      } else if (has_partials()) {
        partials.write(turner.team(), 0, column, term, item % kRun > 0);
      }
    }
  }
};

/// Interleaved RoPE, which pairs elements 2i and 2i + 1. A cell is a pack of a head.
struct RotateNeighbours {
  StridedHeads heads;
  Rows table;
  RotaryPositions positions;
  int head_packs;
  float sign;

  TURNOUT_DEVICE void operator()(Index token, int cell) const {
    const int head = cell / head_packs, column = cell % head_packs * kPackElements;
    const Index position = positions[token], half = table.width / 2;
    Pack pack = heads[head].load(token, column);
    TURNOUT_UNROLL
    for (int i = 0; i < kPackElements; i += 2) {
      const int angle = (column + i) / 2;
      const bool exists = position >= 0 && angle < half;
      const float cosine = exists ? table.get(position, angle) : 0;
      const float sine = exists ? sign * table.get(position, half + angle) : 0;
      const float x = pack[i], y = pack[i + 1];
      pack[i] = x * cosine - y * sine;
      pack[i + 1] = y * cosine + x * sine;
    }
    heads[head].store(token, column, pack);
  }
};

}  // namespace turnout::cuda
