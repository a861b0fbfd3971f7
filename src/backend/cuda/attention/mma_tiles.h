#pragma once

#include "backend/cuda/attention/problem.h"

// The pieces of the tensor-core kernels: bf16 tiles in shared memory, sums in registers, and the
// two GEMMs between them. Each of a block's four warps owns whole rows of every result.

namespace turnout::cuda::flash {

constexpr int kMmaWarps = 4, kMmaThreads = kMmaWarps * simt::kWarp;
/// The M and K of mma.m16n8k16.
constexpr int kMma = 16;
constexpr float kLog2E = 1.4426950408889634F, kLn2 = 0.6931471805599453F;

/// A panel is 64 columns, so that its rows span the 32 banks once, in eight chunks of 16 bytes.
constexpr int kPanelColumns = 64, kPanelRowBytes = 128, kChunkBytes = 16, kPanelChunks = 8;

/// Row r has chunk c at place c ^ (r % 8). So the eight chunks that ldmatrix reads down a column
/// are in different banks, as are the eight that cp.async writes along a row.
TURNOUT_DEVICE int swizzled(int row, int chunk) {
  return row * kPanelRowBytes + (chunk ^ (row & 7)) * kChunkBytes;
}

/// A warp's [kRows, kColumns] in f32, as mma's accumulators. A lane has two rows of each 16, which
/// are its `slots`, and two neighbouring columns of each 8.
template <int kRows, int kColumns>
struct WarpSums {
  static constexpr int kSlots = kRows / 8, kPerSlot = kColumns / 4;

  float parts[kRows / kMma][kColumns / 8][4];

  static TURNOUT_DEVICE int row(int slot) { return slot * 8 + simt::lane() / 4; }
  static TURNOUT_DEVICE int column(int i) { return i / 2 * 8 + simt::lane() % 4 * 2 + i % 2; }
  TURNOUT_DEVICE float& at(int slot, int i) { return parts[slot / 2][i / 2][slot % 2 * 2 + i % 2]; }

  /// Calls `visit(slot, i)` for each of the lane's elements.
  template <class Visit>
  static TURNOUT_DEVICE void for_each(Visit visit) {
    TURNOUT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      TURNOUT_UNROLL
      for (int i = 0; i < kPerSlot; ++i) visit(slot, i);
    }
  }

  TURNOUT_DEVICE void scale(float factor) {
    for_each([&](int slot, int i) { at(slot, i) *= factor; });
  }

  /// Sets the elements that the mask hides, whatever they hold. Rows are queries.
  TURNOUT_DEVICE void hide(Mask mask, float value) {
    if (mask.shows_all(kRows, kColumns)) return;
    for_each([&](int slot, int i) {
      if (!mask.shows(row(slot), column(i))) at(slot, i) = value;
    });
  }
};

/// WarpSums rounded to bf16, as mma's A operands. A lane holds the same elements, so none moves.
template <int kRows, int kColumns>
struct WarpWeights {
  std::uint32_t parts[kRows / kMma][kColumns / kMma][4];

  TURNOUT_DEVICE explicit WarpWeights(WarpSums<kRows, kColumns>& sums) {
    sums.for_each([&](int slot, int i) {
      if (i % 2 != 0) return;
      parts[slot / 2][i / 4][i / 2 % 2 * 2 + slot % 2] =
          simt::round_pair(sums.at(slot, i), sums.at(slot, i + 1));
    });
  }
};

/// One thread's position in a head of aligned bf16, from which it copies its part of each tile.
struct TileSource {
  const char* chunk;     // The first 16 bytes that this thread copies.
  std::uint32_t stride;  // In bytes. It has 32 bits so that an address takes one instruction.
  int width;

  TURNOUT_DEVICE TileSource(const Heads& heads, int head, int token)
      : chunk(heads.first.data + simt::thread() % kPanelChunks * kChunkBytes +
              ((token + simt::thread() / kPanelChunks) * heads.first.stride +
               head * heads.head_stride) *
                  2),
        stride(static_cast<std::uint32_t>(heads.first.stride) * 2),
        width(static_cast<int>(heads.first.width)) {}

  TURNOUT_DEVICE void advance(int rows) { chunk += std::uint64_t{stride} * rows; }
};

template <int kRows, int kColumns>
struct SharedTile {
  static constexpr int kPanels = kColumns / kPanelColumns;

  alignas(kPanelRowBytes) char panels[kPanels][kRows * kPanelRowBytes];

  /// The whole block starts to copy. Rows from `count` on and columns past the width become zeros
  /// and are not read, because 0 · NaN would leak them through a GEMM.
  TURNOUT_DEVICE void copy_async(TileSource source, int count) {
    constexpr int kRowsAtOnce = kMmaThreads / kPanelChunks;
    const int row = simt::thread() / kPanelChunks, chunk = simt::thread() % kPanelChunks;
    TURNOUT_UNROLL
    for (int down = 0; down < kRows; down += kRowsAtOnce, source.advance(kRowsAtOnce)) {
      TURNOUT_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        simt::copy_async(
            panels[panel] + down * kPanelRowBytes + swizzled(row, chunk),
            source.chunk + panel * kPanelRowBytes,
            down < count - row && chunk * kPackElements < source.width - panel * kPanelColumns);
      }
    }
  }

  /// A lane's address for ldmatrix in the 16 × 16 square at (row, column), given the one that it
  /// has in the first square.
  TURNOUT_DEVICE const char* square(int row, int column, int first_square) const {
    return panels[column / kPanelColumns] + row * kPanelRowBytes +
           (first_square ^ (column % kPanelColumns * 2));
  }

  /// Writes a warp's sums to the `span` of aligned rows. bf16 goes through the warp's own rows of
  /// this tile, from `row` on, so that eight lanes store 128 neighbouring bytes.
  template <int kWarpRows, int kWidth>
  TURNOUT_DEVICE void store(WarpSums<kWarpRows, kWidth>& sums, int row, const Rows& to, Span span) {
    static_assert(kWidth <= kColumns);
    if (!to.is_bf16) return store_floats(sums, to, span);
    simt::sync_warp();
    sums.for_each([&](int slot, int i) {
      if (i % 2 != 0) return;
      const int column = sums.column(i), chunk = i / 2;
      simt::store(panels[chunk / kPanelChunks] + column % kPackElements * 2 +
                      swizzled(row + sums.row(slot), chunk % kPanelChunks),
                  simt::round_pair(sums.at(slot, i), sums.at(slot, i + 1)));
    });
    simt::sync_warp();
    const int chunk = simt::lane() % kPanelChunks;
    for (int at = simt::lane() / kPanelChunks; at < span.size(); at += simt::kWarp / kPanelChunks) {
      TURNOUT_UNROLL
      for (int panel = 0; panel < kWidth / kPanelColumns; ++panel) {
        const int column = panel * kPanelColumns + chunk * kPackElements;
        if (column >= to.width) continue;
        simt::store(to.address(span.first + at, column),
                    simt::load<Words>(panels[panel] + swizzled(row + at, chunk)));
      }
    }
  }

  /// Stores f32 directly: four lanes fill a sector of 32 bytes, so it needs no staging.
  template <class Sums>
  static TURNOUT_DEVICE void store_floats(Sums& sums, const Rows& to, Span span) {
    struct alignas(8) Pair {
      float low, high;
    };
    sums.for_each([&](int slot, int i) {
      if (i % 2 != 0 || sums.row(slot) >= span.size() || i * 4 >= to.width) return;
      simt::store(to.address(span.first + sums.row(slot), sums.column(i)),
                  Pair{sums.at(slot, i), sums.at(slot, i + 1)});
    });
  }
};

/// A lane's offset for ldmatrix to load a 16 × 16 square's 8 × 8 quarters by columns, or by rows.
TURNOUT_DEVICE int quarters_down() { return swizzled(simt::lane() % kMma, simt::lane() / kMma); }
TURNOUT_DEVICE int quarters_across() {
  return swizzled(simt::lane() / kMma * 8 + simt::lane() % 8, simt::lane() / 8 % 2);
}

/// sums += left[row..] · rightᵀ.
template <int kRows, int kColumns, int kLeftRows, int kDepth>
TURNOUT_DEVICE void add_scores(WarpSums<kRows, kColumns>& sums,
                               const SharedTile<kLeftRows, kDepth>& left, int row,
                               const SharedTile<kColumns, kDepth>& right) {
  TURNOUT_UNROLL
  for (int k = 0; k < kDepth; k += kMma) {
    std::uint32_t a[kRows / kMma][4];
    TURNOUT_UNROLL
    for (int m = 0; m < kRows / kMma; ++m) {
      simt::load_matrices(a[m], left.square(m * kMma, k, row * kPanelRowBytes + quarters_down()));
    }
    TURNOUT_UNROLL
    for (int n = 0; n < kColumns / kMma; ++n) {
      std::uint32_t b[4];
      simt::load_matrices(b, right.square(n * kMma, k, quarters_across()));
      TURNOUT_UNROLL
      for (int m = 0; m < kRows / kMma; ++m) {
        simt::mma(sums.parts[m][2 * n], a[m], b[0], b[1]);
        simt::mma(sums.parts[m][2 * n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

/// sums += weights · right, with the columns of `right` from `first_panel` on.
template <int kRows, int kColumns, int kDepth, int kWidth>
TURNOUT_DEVICE void add_weighted(WarpSums<kRows, kColumns>& sums,
                                 const WarpWeights<kRows, kDepth>& weights,
                                 const SharedTile<kDepth, kWidth>& right, int first_panel = 0) {
  TURNOUT_UNROLL
  for (int k = 0; k < kDepth / kMma; ++k) {
    TURNOUT_UNROLL
    for (int n = 0; n < kColumns / kMma; ++n) {
      std::uint32_t b[4];
      simt::load_matrices_transposed(b, right.square(k * kMma, n * kMma, quarters_down()) +
                                            first_panel * sizeof right.panels[0]);
      TURNOUT_UNROLL
      for (int m = 0; m < kRows / kMma; ++m) {
        simt::mma(sums.parts[m][2 * n], weights.parts[m][k], b[0], b[1]);
        simt::mma(sums.parts[m][2 * n + 1], weights.parts[m][k], b[2], b[3]);
      }
    }
  }
}

/// Afterwards every copy that was started has landed, and every warp has left the tiles it read.
TURNOUT_DEVICE void finish_copies() {
  simt::wait_for_copies<0>();
  simt::sync_block();
}

}  // namespace turnout::cuda::flash
