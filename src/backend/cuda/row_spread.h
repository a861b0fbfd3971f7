#pragma once

#include <algorithm>
#include <bit>

#include "backend/cuda/views.h"

// Helpers for memory-bound kernels, which must keep many loads in flight.

namespace turnout::cuda {

/// Maps a ForEach's indices to rows. Each row gets a power of two of them, so that no division is
/// needed, and each index takes every `lanes()`-th piece of its row.
struct RowSpread {
  int shift = 0;

  /// A row gets a warp, or fewer lanes if it is short. A long row gets more, while each lane still
  /// has a few pieces.
  static RowSpread over(Index pieces) {
    const auto count = static_cast<std::uint64_t>(pieces);
    const std::uint64_t few = std::min<std::uint64_t>(std::bit_ceil(count), simt::kWarp);
    return {std::countr_zero(std::max(few, std::bit_floor(count / 4)))};
  }
  static RowSpread over_packs(Index width) { return over(ceil_div(width, kPackElements)); }
  Index count(Index rows) const { return rows << shift; }

  TURNOUT_DEVICE Index row(Index i) const { return i >> shift; }
  TURNOUT_DEVICE Index lanes() const { return Index{1} << shift; }
  TURNOUT_DEVICE Index lane(Index i) const { return i & (lanes() - 1); }
  TURNOUT_DEVICE Index first_column(Index i) const { return lane(i) * kPackElements; }
  TURNOUT_DEVICE Index column_step() const { return lanes() * kPackElements; }
};

/// Rows of whole, aligned packs of bf16. With no branch between them, loads can be issued together.
struct WholePackRows {
  char* data;
  Index stride;

  /// Whether `rows` has this form, or is absent.
  static bool fits(const Rows& rows) {
    return rows.data == nullptr ||
           (rows.is_bf16 && rows.is_aligned && rows.width % kPackElements == 0);
  }
  explicit WholePackRows(const Rows& rows) : data(rows.data), stride(rows.stride) {}

  TURNOUT_DEVICE Pack load(Index row, Index column) const {
    const auto words = simt::load<Words>(data + 2 * (row * stride + column));
    Pack pack;
    TURNOUT_UNROLL
    for (int i = 0; i < 4; ++i) {
      pack[2 * i] = simt::widen_low(words.at[i]);
      pack[2 * i + 1] = simt::widen_high(words.at[i]);
    }
    return pack;
  }

  TURNOUT_DEVICE void store(Index row, Index column, const Pack& pack) const {
    Words words;
    TURNOUT_UNROLL
    for (int i = 0; i < 4; ++i) words.at[i] = simt::round_pair(pack[2 * i], pack[2 * i + 1]);
    simt::store(data + 2 * (row * stride + column), words);
  }
};

}  // namespace turnout::cuda
