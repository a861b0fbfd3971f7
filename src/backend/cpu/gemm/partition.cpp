#include "backend/cpu/gemm/partition.h"

#include <algorithm>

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
// A span below the first is not worth waking a thread for. One above the second is halved, so that
// a thread that is held up leaves its later spans to the others.
constexpr double kLeastSpan = 4e5, kLongSpan = 1.2e8;

double cost_of_row(const GemmProblem& group, Index columns) {
  const Index left_columns = group.base.left.lines_run_along_depth ? 8 : 24;
  return static_cast<double>((columns + left_columns) *
                             (group.base.depth + group.extra.depth + kOutputDepth));
}

// Where a thread's share of a group is small, a narrow, tall tile packs less than a wide, flat one.
Index tile_width(const TileJob& job, const GemmProblem& group, double share) {
  const MicroKernel& kernel = job.kernel;
  const Index widest = widest_tile(kernel, job.columns, job.sides, group.base.depth);
  if (job.epilogue != nullptr && job.epilogue->sums_over_columns) return widest;
  const double area = share / static_cast<double>(group.base.depth + kOutputDepth);
  const auto cost_per_output = [&](Index width) {
    const Index columns = job.sides * std::min(width, job.columns);
    const double fitting = area / static_cast<double>(columns);
    const double rows = std::min(std::max(fitting, static_cast<double>(kernel.strip_rows)),
                                 static_cast<double>(std::min(group.rows, kMostTileRows)));
    // Part of a panel leaves accumulators idle, and a tile larger than a share leaves threads idle.
    const double waste = (width < kernel.panel_columns ? 1.3 : 1) * std::max(rows / fitting, 1.0);
    return waste * (1 + kRightRows / rows) * cost_of_row(group, columns) /
           static_cast<double>(columns);
  };
  Index best = widest;
  for (Index width = kNarrowestTile; width < widest; width *= 2) {
    if (cost_per_output(width) < cost_per_output(best)) best = width;
  }
  return best;
}

std::vector<OutputTile> cut_into_tiles(const TileJob& job, int threads) {
  double share = 0;
  for (const GemmProblem& group : job.groups) {
    share += static_cast<double>(group.rows * job.sides * job.columns) *
             static_cast<double>(group.base.depth + kOutputDepth) / threads;
  }
  std::vector<OutputTile> tiles;
  for (Index number = 0; number < std::ssize(job.groups) && job.columns > 0; ++number) {
    const GemmProblem& group = job.groups[number];
    if (group.rows == 0) continue;
    const Index width = tile_width(job, group, std::max(share, kLeastSpan));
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
  /// `split_cost` is what ending a span within a tile adds to the total.
  SpanSizes(int threads, double split_cost) : threads_(threads), split_cost_(split_cost) {}

  double next(double left) {
    if (in_round_ == 0) {
      const auto threads = static_cast<double>(threads_);
      in_round_ = static_cast<Index>(std::clamp(left / kLeastSpan, 1.0, threads));
      later_ = threads_ > 1 && left / threads > kLongSpan ? left / 2 : 0;
    }
    const auto spans = static_cast<double>(in_round_--);
    if (in_round_ == 0 && later_ == 0) return 2 * left;
    return (left - later_ + (spans - 1) * split_cost_) / spans;
  }

 private:
  Index threads_;
  double split_cost_;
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
  SpanSizes sizes(threads, packing / static_cast<double>(whole.size()));
  const Index strip = job.kernel.strip_rows;
  job.tiles.reserve(whole.size() + threads);
  job.span_starts.reserve(threads + 1);
  double room = 0;  // What the open span can still take.
  for (OutputTile tile : whole) {
    const double row_cost = row_cost_of(tile);
    const auto rows_in_room = [&] {
      const double rows = std::clamp(room / row_cost - kRightRows, 0.0, double{2 * kMostTileRows});
      return (static_cast<Index>(rows) + strip / 2) / strip * strip;
    };
    while (tile.rows > 0) {
      if (rows_in_room() == 0) {
        job.span_starts.push_back(std::ssize(job.tiles));
        room = sizes.next(left);
      }
      const Index rows = std::min(std::max(rows_in_room(), strip), tile.rows);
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
