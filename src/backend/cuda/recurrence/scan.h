#pragma once

#include "backend/cuda/reduce.h"
#include "backend/cuda/views.h"
#include "ops/chunked_scan.h"

// The chunked scan on a GPU. A block takes one head through a share of the documents. Its working
// matrices are in global memory, and its products are f32 multiply-adds, not the tensor cores'.

namespace turnout::cuda {

class BlockTeam {
 public:
  static constexpr int kThreads = 256;
  /// The threads form a square, and each has kEach × kEach outputs of a tile.
  static constexpr int kSide = 16, kEach = 4, kTile = kSide * kEach, kDepth = 16;
  struct Tiles {
    float left[kDepth][kTile + 1], right[kDepth][kTile + 1];
  };

  TURNOUT_DEVICE explicit BlockTeam(Tiles& tiles) : tiles_(tiles) {}

  TURNOUT_DEVICE void multiply(ScanMatrix left, ScanMatrix right, ScanMatrix out, int rows,
                               int columns, int depth, bool accumulates) const {
    const int y = simt::thread() / kSide, x = simt::thread() % kSide;
    for (int top = 0; top < rows; top += kTile) {
      for (int start = 0; start < columns; start += kTile) {
        float sums[kEach][kEach] = {};
        for (int done = 0; done < depth; done += kDepth) {
          stage(left, !left.is_transposed, top, rows, done, depth, tiles_.left);
          stage(right, right.is_transposed, start, columns, done, depth, tiles_.right);
          simt::sync_block();
          if (top + y < rows && start + x < columns) add_tile_product(y, x, sums);
          simt::sync_block();
        }
        TURNOUT_UNROLL
        for (int i = 0; i < kEach * kEach; ++i) {
          const int row = top + y + i / kEach * kSide, column = start + x + i % kEach * kSide;
          if (row >= rows || column >= columns) continue;
          out(row, column) = sums[i / kEach][i % kEach] + (accumulates ? out(row, column) : 0);
        }
      }
    }
    simt::sync_block();
  }

  TURNOUT_DEVICE void scale_rows(ScanMatrix input, RowFactors factors, ScanMatrix out, int rows,
                                 int columns, bool accumulates) const {
    const Rows from{input.data, input.stride, columns, input.is_bf16};
    const Rows to{out.data, out.stride, columns, out.is_bf16};
    each(rows, columns, [&](int i, int j) {
      to.set(i, j, from.get(i, j) * factors[i] + (accumulates ? to.get(i, j) : 0));
    });
  }

  TURNOUT_DEVICE void dot_rows(ScanMatrix first, ScanMatrix second, float* out, int rows,
                               int columns) const {
    constexpr int kLanes = 4;
    for (int top = 0; top < rows; top += kThreads / kLanes) {
      const int i = top + simt::thread() / kLanes, lane = simt::thread() % kLanes;
      float sum = 0;
      for (int j = lane; i < rows && j < columns; j += kLanes) sum += first(i, j) * second(i, j);
      sum = reduce_warp<kLanes>(sum, Sum{});
      if (i < rows && lane == 0) out[i] = sum;
    }
    simt::sync_block();
  }

  /// Forward substitution, with a thread for each column.
  TURNOUT_DEVICE void invert(ScanMatrix lower, ScanMatrix out, int size) const {
    each(size, [&](int j) {
      for (int i = 0; i < size; ++i) {
        float sum = i == j ? 1 : 0;
        for (int k = 0; k < i; ++k) sum -= lower(i, k) * out(k, j);
        out(i, j) = sum;
      }
    });
  }

  template <class Body>
  TURNOUT_DEVICE void each(int count, const Body& body) const {
    for (int i = simt::thread(); i < count; i += kThreads) body(i);
    simt::sync_block();
  }

  template <class Body>
  TURNOUT_DEVICE void each(int rows, int columns, const Body& body) const {
    for (int i = simt::warp(); i < rows; i += kThreads / simt::kWarp) {
      for (int j = simt::lane(); j < columns; j += simt::kWarp) body(i, j);
    }
    simt::sync_block();
  }

 private:
  // Copies a tile of an operand to [depth, outer], with zeros past its edges. Neighbouring threads
  // read neighbouring addresses.
  static TURNOUT_DEVICE void stage(ScanMatrix source, bool rows_run_along_depth, int first,
                                   int outer, int done, int depth,
                                   float (&tile)[kDepth][kTile + 1]) {
    for (int i = simt::thread(); i < kDepth * kTile; i += kThreads) {
      const int d = rows_run_along_depth ? i % kDepth : i / kTile;
      const int o = rows_run_along_depth ? i / kDepth : i % kTile;
      const bool exists = first + o < outer && done + d < depth;
      tile[d][o] = !exists                ? 0
                   : rows_run_along_depth ? source(first + o, done + d)
                                          : source(done + d, first + o);
    }
  }

  TURNOUT_DEVICE void add_tile_product(int y, int x, float (&sums)[kEach][kEach]) const {
    for (int d = 0; d < kDepth; ++d) {
      TURNOUT_UNROLL
      for (int i = 0; i < kEach * kEach; ++i) {
        sums[i / kEach][i % kEach] +=
            tiles_.left[d][y + i / kEach * kSide] * tiles_.right[d][x + i % kEach * kSide];
      }
    }
  }

  Tiles& tiles_;
};

/// The grid is (shares of the documents, heads).
template <bool kIsBackward>
struct ScanDocuments {
  static constexpr int kThreads = BlockTeam::kThreads;
  struct Shared {
    BlockTeam::Tiles tiles;
    ScanScratch matrices;  // Its pointers would fill the registers.
  };

  ScanCall call;
  const Index* offsets;
  Index documents, scratch_floats;
  float *scratch, *checkpoints;
  ErrorFlag error_flag;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const int head = simt::block_y();
    const Index block = Index{head} * simt::blocks_x() + simt::block_x();
    const BlockTeam team(shared.tiles);
    team.each(1,
              [&](int) { shared.matrices = ScanScratch(call, scratch + block * scratch_floats); });
    ChunkedScan<BlockTeam> scan(team, call, shared.matrices, head);
    for (Index document = simt::block_x(); document < documents; document += simt::blocks_x()) {
      const Index first = offsets[document], end = offsets[document + 1];
      if (first < 0 || end < first || end > call.tokens || (document == 0 && first != 0) ||
          (document == documents - 1 && end != call.tokens)) {
        return error_flag.raise(ErrorFlag::kOffsets, document);
      }
      if constexpr (kIsBackward) {
        scan.backward(first, end, checkpoints + head * call.checkpoint_floats());
      } else {
        scan.forward(first, end);
      }
    }
  }
};

}  // namespace turnout::cuda
