#include "backend/cpu/gemm/partition.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace turnout::cpu {
namespace {

// The size of a packed block of the right operand, which shares L2 with the next one, unpacked.
constexpr Index kPackedWords = Index{64} << 10;
constexpr Index kNarrowestTile = 32;

// Costs are in multiply-adds. That of a tile is
//   (rows + kRightRows) · (columns + left_columns) · (depth + kOutputDepth)
// because packing the right operand takes as long as multiplying it by so many more rows, fetching
// the left one as so many more columns, and finishing the output as so much more depth.
constexpr Index kRightRows = 24, kOutputDepth = 24;
// A smaller span is not worth waking a thread for.
constexpr double kLeastSpan = 4e5;

Index left_columns(const GemmProblem& group) {
  return group.base.left.lines_run_along_depth ? 8 : 24;
}

double cost_of_row(const GemmProblem& group, Index columns) {
  return static_cast<double>((columns + left_columns(group)) *
                             (group.base.depth + group.extra.depth + kOutputDepth));
}

// Where a thread's share is small, a narrow, tall tile packs less than a wide, flat one. For a
// given area the cost is least at  columns² = area · left_columns / kRightRows,  if there are rows
// enough.
Index tile_width(const TileJob& job, const GemmProblem& group, double share) {
  const MicroKernel& kernel = job.kernel;
  const Index widest = widest_tile(kernel, job.columns, job.sides, group.base.depth);
  if (job.epilogue != nullptr && job.epilogue->sums_over_columns) return widest;
  const double area = share / static_cast<double>(group.base.depth + kOutputDepth);
  const double columns =
      std::max(std::sqrt(area * static_cast<double>(left_columns(group)) / kRightRows),
               area / static_cast<double>(std::min(group.rows, kMostTileRows)));
  // Part of a panel leaves accumulators idle, so it is only for a share of a few strips.
  const bool is_tiny = area < static_cast<double>(4 * kernel.strip_rows * kernel.panel_columns);
  const Index narrowest = std::max(kNarrowestTile, is_tiny ? 0 : kernel.panel_columns);
  const auto nearest = std::bit_floor(static_cast<std::uint64_t>(1.4 * columns) / job.sides);
  return std::min(std::max(static_cast<Index>(nearest), narrowest), widest);
}

std::vector<OutputTile> cut_into_tiles(const TileJob& job, int threads) {
  double share = 0;
  for (const GemmProblem& group : job.groups) {
    share += static_cast<double>(group.rows * job.sides * job.columns) *
             static_cast<double>(group.base.depth + kOutputDepth);
  }
  share = std::max(share / threads, kLeastSpan);
  std::vector<OutputTile> tiles;
  tiles.reserve(2 * job.groups.size() + threads);
  for (Index number = 0; number < std::ssize(job.groups) && job.columns > 0; ++number) {
    const GemmProblem& group = job.groups[number];
    if (group.rows == 0) continue;
    const Index width = tile_width(job, group, share);
    const Index height = even_piece(group.rows, kMostTileRows, job.kernel.strip_rows);
    for (Index row = 0; row < group.rows; row += height) {
      for (Index column = 0; column < job.columns; column += width) {
        const Index columns = std::min(width, job.columns - column);
        tiles.push_back({number, row, std::min(height, group.rows - row), column, columns,
                         round_up(columns, job.kernel.panel_columns)});
      }
    }
  }
  return tiles;
}

// Spans come in rounds of one for each thread. A round takes half of what is left, and the last
// all.
class SpanSizes {
 public:
  /// `split_cost` is what ending a span within a tile adds to the total. Rounds after the first may
  /// add 3%.
  SpanSizes(int threads, double total, double split_cost)
      : threads_(threads),
        split_cost_(split_cost),
        more_rounds_(threads > 1 ? static_cast<Index>(0.03 * total / threads / split_cost) : 0) {}

  double next(double left) {
    if (in_round_ == 0) {
      const auto threads = static_cast<double>(threads_);
      in_round_ = static_cast<Index>(std::clamp(left / kLeastSpan, 1.0, threads));
      later_ = more_rounds_-- > 0 && left / threads > 6 * split_cost_ ? left / 2 : 0;
    }
    const auto spans = static_cast<double>(in_round_--);
    if (in_round_ == 0 && later_ == 0) return 2 * left;
    return (left - later_ + (spans - 1) * split_cost_) / spans;
  }

 private:
  Index threads_;
  double split_cost_;
  Index more_rounds_;
  Index in_round_ = 0;  // The spans that this round still has.
  double later_ = 0;    // The cost that is kept for later rounds.
};

}  // namespace

Index widest_tile(const MicroKernel& kernel, Index columns, Index sides, Index depth) {
  const Index words = std::max<Index>(kernel.words(block_depth(kernel, depth)), 1);
  const Index fitting = std::min(kPackedWords / words, kMostBlockColumns) / sides;
  const Index panel = kernel.panel_columns;
  return even_piece(columns, std::max(fitting / panel * panel, panel), panel);
}

void partition(TileJob& job, int threads) {
  const std::vector<OutputTile> whole = cut_into_tiles(job, threads);
  if (whole.empty()) return;
  const auto row_cost_of = [&](const OutputTile& tile) {
    return cost_of_row(job.groups[tile.group], job.sides * tile.columns);
  };
  double left = 0, packing = 0;
  for (const OutputTile& tile : whole) {
    left += static_cast<double>(tile.rows + kRightRows) * row_cost_of(tile);
    packing += kRightRows * row_cost_of(tile);
  }
  SpanSizes sizes(threads, left, packing / static_cast<double>(whole.size()));
  const Index strip = job.kernel.strip_rows;
  job.tiles.reserve(whole.size() + threads);
  job.span_starts.reserve(threads + 1);
  double room = 0;  // What the open span can still take.
  for (OutputTile tile : whole) {
    const double row_cost = row_cost_of(tile);
    while (tile.rows > 0) {
      const bool is_new =
          room < static_cast<double>(std::min(strip / 2, tile.rows) + kRightRows) * row_cost;
      if (is_new) {
        job.span_starts.push_back(std::ssize(job.tiles));
        room = sizes.next(left);
      }
      Index rows = tile.rows;
      if (room < static_cast<double>(rows + kRightRows) * row_cost) {
        Index fitting = std::max(static_cast<Index>(room / row_cost) - kRightRows, strip);
        // If the tile's last piece would nearly fill a span, no other tile could share that span.
        const Index even = ceil_div(rows, ceil_div(rows, fitting));
        if (is_new && even + kRightRows > fitting) fitting = std::max(even, strip);
        rows = std::min((fitting + strip / 2) / strip * strip, rows);
      }
      job.tiles.push_back(tile);
      job.tiles.back().rows = rows;
      tile.row += rows;
      tile.rows -= rows;
      room -= static_cast<double>(rows + kRightRows) * row_cost;
      left -= static_cast<double>(rows + (tile.rows == 0 ? kRightRows : 0)) * row_cost;
    }
  }
  job.span_starts.push_back(std::ssize(job.tiles));
}

}  // namespace turnout::cpu
