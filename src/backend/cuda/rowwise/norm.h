#pragma once

#include "backend/cuda/reduce.h"
#include "backend/cuda/rowwise/packs.h"

// RMSNorm. A row is read twice, the second time from the cache, which leaves few registers in use
// and so many rows in flight. A thread writes only columns that no other reads, so any output may
// be an input.

namespace turnout::cuda {

/// The threads that share a row: a warp for narrow rows, and a whole block for wide ones.
template <int kLanes>
struct RowTeam {
  static constexpr int kThreads = kLanes == simt::kWarp ? 128 : kLanes;
  static constexpr int kRowsPerBlock = kThreads / kLanes;
  static constexpr int kStep = kLanes * kPackElements;

  struct Shared {
    float partials[kThreads / simt::kWarp];
  };

  static TURNOUT_DEVICE Index row() {
    return Index{simt::block_x()} * kRowsPerBlock + simt::thread() / kLanes;
  }
  static TURNOUT_DEVICE int first_column() { return simt::thread() % kLanes * kPackElements; }
  static TURNOUT_DEVICE float sum(float value, [[maybe_unused]] Shared& shared) {
    if constexpr (kLanes == simt::kWarp) {
      return reduce_warp(value, Sum{});
    } else {
      return reduce_block(value, shared.partials, Sum{});
    }
  }
};

constexpr int kWideNormLanes = 256;

/// The kernel of `rms_norm_forward`, whose declaration gives the formula.
template <int kLanes>
struct NormForward {
  using Team = RowTeam<kLanes>;
  using Shared = typename Team::Shared;
  static constexpr int kThreads = Team::kThreads, kBlocksPerSm = 1536 / kThreads;

  Rows input, weight, normalized, out;
  float* inverse_rms;
  Index rows;
  float epsilon;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Index row = Team::row();
    if (row >= rows) return;
    float squares = 0;
    for (int column = Team::first_column(); column < input.width; column += Team::kStep) {
      const Pack x = input.load(row, column);
      squares += packs::dot(x, x);
    }
    const float inverse =
        1 / sqrtf(Team::sum(squares, shared) / static_cast<float>(input.width) + epsilon);
    if (Team::first_column() == 0) inverse_rms[row] = inverse;
    for (int column = Team::first_column(); column < input.width; column += Team::kStep) {
      const Pack unit = packs::times(input.load(row, column), inverse);
      normalized.store(row, column, unit);
      out.store(row, column, packs::times(unit, weight.load(0, column)));
    }
  }
};

/// The input gradient of `rms_norm_backward`, whose declaration gives the formula.
template <int kLanes>
struct NormBackward {
  using Team = RowTeam<kLanes>;
  using Shared = typename Team::Shared;
  static constexpr int kThreads = Team::kThreads, kBlocksPerSm = 1280 / kThreads;

  Rows normalized, weight, d_out, d_input;
  const float* inverse_rms;
  Index rows;

  TURNOUT_DEVICE Pack weighted(Index row, int column) const {
    return packs::times(d_out.load(row, column), weight.load(0, column));
  }

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Index row = Team::row();
    if (row >= rows) return;
    const float inverse = inverse_rms[row];
    float along = 0;
    for (int column = Team::first_column(); column < d_out.width; column += Team::kStep) {
      along += packs::dot(weighted(row, column), normalized.load(row, column));
    }
    const float radial = Team::sum(along, shared) / static_cast<float>(d_out.width);
    for (int column = Team::first_column(); column < d_out.width; column += Team::kStep) {
      const Pack g = weighted(row, column), unit = normalized.load(row, column);
      d_input.write(row, column,
                    packs::each([&](int i) { return (g[i] - unit[i] * radial) * inverse; }), true);
    }
  }
};

}  // namespace turnout::cuda
