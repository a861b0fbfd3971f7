#include "backend/cpu/gemm/decoding.h"

#include <algorithm>
#include <atomic>

#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {
namespace {

constexpr Index kStreamedRows = 64, kStreamedColumns = 256;  // The most in a tile.
constexpr Index kStreamedSums = kStreamedRows * (2 * kStreamedColumns + kMostLanes);
// So many lines are dequantised at once: at most 32 KiB in bf16.
constexpr Index kDequantizedLines = 2 * Index{kDotColumns};

void multiply_quantized(const Simd& simd, const Operand& left, const QuantizedOperand& right,
                        Index depth, const Tile& sums, float* scratch) {
  for (Index done = 0; done < depth; done += kMostCodeDepth) {
    const Index count = std::min(kMostCodeDepth, depth - done);
    const Operand rows = left.from(0, done);
    if (sums.rows == 1 && right.from(0, done).multiply_row(simd, rows.line(0), sums.columns, count,
                                                           sums.data, done > 0))
      continue;
    for (Index column = 0; column < sums.columns; column += kDequantizedLines) {
      const Tile part{sums.data + column, sums.stride, sums.rows,
                      std::min(kDequantizedLines, sums.columns - column)};
      const Operand lines = right.from(column, done).dequantize(simd, part.columns, count, scratch);
      simd.multiply_lines(rows, lines, count, part, done > 0);
    }
  }
}

void stream_tile(const TileJob& job, const OutputTile& tile, float* scratch) {
  const auto& [first_row, rows, base, extra] = job.groups[tile.group];
  const Index stride = job.sides * tile.side_stride + kMostLanes;
  for (Index side = 0; side < job.sides; ++side) {
    const Tile sums{scratch + side * tile.side_stride, stride, tile.rows, tile.columns};
    const Index column = side * job.columns + tile.column;
    const Operand left = base.left.from(tile.row, 0);
    base.quantized
        ? multiply_quantized(job.simd, left, base.quantized.from(column, 0), base.depth, sums,
                             scratch + kStreamedSums)
        : job.simd.multiply_lines(left, base.right.from(column, 0), base.depth, sums, false);
    if (extra.depth == 0) continue;
    job.simd.multiply_lines(extra.left.from(tile.row, 0), extra.right.from(column, 0), extra.depth,
                            sums, true);
  }
  for (Index i = 0; i < tile.rows; ++i) {
    const Index row = first_row + tile.row + i;
    float* sums = scratch + i * stride;
    if (job.epilogue != nullptr) {
      job.epilogue->finish(tile, row, sums);
      continue;
    }
    const Operand out = operand_of(job.out, job.out.ndim() == 3 ? tile.group : 0);
    job.simd.scale(sums, 1, out.line(row) + tile.column, tile.columns, job.accumulates);
  }
}

// Tiles are in the order of their weights in memory. They are small, because the other threads wait
// for the last one.
std::vector<OutputTile> cut_into_streams(const TileJob& job) {
  constexpr Index kTileElements = Index{32} << 10;
  std::vector<OutputTile> tiles;
  for (Index group = 0; const GemmProblem& problem : job.groups) {
    const Index most = std::min(
        round_up(ceil_div(kTileElements, std::max<Index>(problem.base.depth, 1)), kMostLanes),
        kStreamedColumns);
    for (Index row = 0; row < problem.rows; row += kStreamedRows) {
      for (Index column = 0; column < job.columns; column += most) {
        const Index columns = std::min(most, job.columns - column);
        tiles.push_back({group, row, std::min(kStreamedRows, problem.rows - row), column, columns,
                         round_up(columns, kMostLanes)});
      }
    }
    ++group;
  }
  return tiles;
}

}  // namespace

bool can_stream(const TileJob& job) {
  const auto suits = [](const Term& term) {
    return term.left.lines_run_along_depth &&
           (term.quantized ? !term.quantized.weight->is_transposed()
                           : term.right.lines_run_along_depth);
  };
  return std::ranges::all_of(job.groups, [&](const GemmProblem& group) {
    return suits(group.base) && suits(group.extra);
  });
}

// Each thread has a stretch of the tiles, so that prefetching runs on from one to the next. One
// that has finished its own helps with the others'.
void stream_weights(const Context& context, const TileJob& job, const Tensor& scratch) {
  const std::vector<OutputTile> all = cut_into_streams(job);
  const Index tiles = std::ssize(all), stretches = std::min<Index>(context.threads(), tiles);
  struct alignas(64) Taken {
    std::atomic<Index> count = 0;
  };
  std::vector<Taken> taken(stretches);
  parallel_for(context, stretches, [&](Index own, int worker) {
    constexpr Index kMostHelped = 4;
    for (Index i = 0; i < std::min(stretches, kMostHelped); ++i) {
      const Index stretch = (own + i) % stretches;
      const Index first = tiles * stretch / stretches, end = tiles * (stretch + 1) / stretches;
      for (Index tile = 0; (tile = first + taken[stretch].count++) < end;)
        stream_tile(job, all[tile], scratch.row<float>(worker));
    }
  });
}

}  // namespace turnout::cpu
