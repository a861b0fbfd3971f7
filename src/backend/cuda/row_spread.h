#pragma once

#include <algorithm>
#include <bit>

#include "backend/cuda/views.h"

// For steps that pass once over matrices, and so must keep many loads in flight.

namespace turnout::cuda {

/// Gives each row a power of two of a ForEach's indices, so that none need divide. Each takes every
/// `lanes()`-th piece of its row.
struct RowSpread {
  int shift = 0;

  /// A warp, or fewer for a short row. A long one gets more, and each lane still a few pieces.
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

  /// Absent rows fit too.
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
