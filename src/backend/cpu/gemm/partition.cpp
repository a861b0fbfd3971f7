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
// A smaller first span is not worth waking a thread for, and smaller later ones would have many
// threads contend for the queue.
constexpr double kLeastSpan = 4e5, kLeastLaterSpan = 3e6;
// The part of a thread's share that its first span has, if later ones follow.
constexpr double kFirstPart = 0.75;

double as_cost(Index count) { return static_cast<double>(count); }

Index left_columns(const GemmProblem& group) {
  return group.base.left.lines_run_along_depth ? 8 : 24;
}

Index depth_of(const GemmProblem& group) {
  return group.base.depth + group.extra.depth + kOutputDepth;
}

class Partitioner {
 public:
  Partitioner(TileJob& job, int threads)
      : job_(job),
        strip_(job.kernel.strip_rows),
        least_width_(job.epilogue != nullptr ? job.epilogue->column_unit : 1),
        unit_(std::max(job.kernel.panel_columns, least_width_)),
        threads_(threads) {}

  void run() {
    estimate();
    job_.tiles.reserve(2 * job_.groups.size() + 4 * threads_);
    job_.span_starts.reserve(4 * threads_);
    for (Index number = 0; const GemmProblem& group : job_.groups) {
      const Index height = even_piece(group.rows, kMostTileRows, strip_);
      const Index widest = widest_tile(group);
      for (Index row = 0; row < group.rows; row += height) {
        const Index rows = std::min(height, group.rows - row);
        for (Index column = 0, columns = 0; column < job_.columns; column += columns) {
          columns = std::min(tile_width(group, widest), job_.columns - column);
          add({number, row, rows, column, columns, round_up(columns, job_.kernel.panel_columns)});
        }
      }
      ++number;
    }
    job_.span_starts.push_back(std::ssize(job_.tiles));
  }

 private:
  double cost_of_row(const GemmProblem& group, Index columns) const {
    return as_cost((job_.sides * columns + left_columns(group)) * depth_of(group));
  }

  Index widest_tile(const GemmProblem& group) const {
    const MicroKernel& kernel = job_.kernel;
    const Index words = std::max<Index>(kernel.words(block_depth(kernel, group.base.depth)), 1);
    const Index fitting = std::min(kPackedWords / words, kMostBlockColumns) / job_.sides;
    return even_piece(job_.columns, std::max(fitting / unit_ * unit_, unit_), unit_);
  }

  // In a small span, a narrow, tall tile packs less than a wide, flat one. For a given area the
  // cost is least at  columns² = area · left_columns / kRightRows,  if there are rows enough.
  Index tile_width(const GemmProblem& group, Index widest) const {
    const double area = span_ / as_cost(depth_of(group));
    const double columns = std::max(std::sqrt(area * as_cost(left_columns(group)) / kRightRows),
                                    area / as_cost(std::min(group.rows, kMostTileRows)));
    // Part of a panel leaves accumulators idle, so it is only for a span of a few strips.
    const bool is_tiny = area < as_cost(4 * strip_ * unit_);
    const Index narrowest = std::max(kNarrowestTile, is_tiny ? least_width_ : unit_);
    const auto nearest = std::bit_floor(static_cast<std::uint64_t>(1.4 * columns) / job_.sides);
    return std::min(std::max(static_cast<Index>(nearest), narrowest), widest);
  }

  void estimate() {
    for (const GemmProblem& group : job_.groups)
      work_left_ += as_cost(group.rows * job_.sides * job_.columns * depth_of(group));
    span_ = std::max(work_left_ / threads_, kLeastSpan);
    double total = 0, packing = 0, narrow_packing = 0, tiles = 0;
    for (const GemmProblem& group : job_.groups) {
      if (group.rows == 0 || job_.columns == 0) continue;
      const Index width = std::min(tile_width(group, widest_tile(group)), job_.columns);
      const double across = as_cost(job_.columns) / as_cost(width);
      const double count = across * as_cost(ceil_div(group.rows, kMostTileRows));
      total += across * as_cost(group.rows) * cost_of_row(group, width);
      packing += count * kRightRows * cost_of_row(group, width);
      narrow_packing += count * kRightRows * cost_of_row(group, std::min(width, unit_));
      tiles += count;
    }
    if (tiles == 0) return;
    split_cost_ = packing / tiles;
    cost_per_work_ = (total + packing) / work_left_;
    first_spans_ = static_cast<Index>(std::clamp((total + packing) / kLeastSpan, 1.0, threads_));
    // Later spans pack again, which must be little beside a share.
    const double least = std::max(4 * narrow_packing / tiles, kLeastLaterSpan);
    if (threads_ > 1 && span_ > 6 * least) least_later_ = least;
    work_for_later_ = least_later_ > 0 ? (1 - kFirstPart) * work_left_ : 0;
  }

  void open_span() {
    job_.span_starts.push_back(std::ssize(job_.tiles));
    if (first_spans_ > 0) {
      const double spans = as_cost(first_spans_--);
      room_ = (work_left_ - work_for_later_) * cost_per_work_ / spans + split_cost_;
      if (first_spans_ == 0 && least_later_ == 0) room_ = INFINITY;
    } else {
      room_ = span_ = std::max(work_left_ * cost_per_work_ / threads_, least_later_);
    }
  }

  // Splits the tile between its rows wherever a span ends.
  void add(OutputTile tile) {
    const GemmProblem& group = job_.groups[tile.group];
    const double row_cost = cost_of_row(group, tile.columns);
    const auto cost_of = [&](Index rows) { return as_cost(rows + kRightRows) * row_cost; };
    while (tile.rows > 0) {
      const bool is_new = room_ < cost_of(std::min(kRightRows / 2, tile.rows));
      if (is_new) open_span();
      Index rows = tile.rows;
      if (room_ < cost_of(rows)) {
        Index fitting = std::max(static_cast<Index>(room_ / row_cost) - kRightRows, strip_);
        // If the tile's last piece would nearly fill a span, no other tile could share that span.
        const Index even = ceil_div(rows, ceil_div(rows, fitting));
        if (is_new && even + kRightRows > fitting) fitting = std::max(even, strip_);
        rows = std::min((fitting + strip_ / 2) / strip_ * strip_, rows);
      }
      job_.tiles.push_back(tile);
      job_.tiles.back().rows = rows;
      tile.row += rows;
      tile.rows -= rows;
      room_ -= cost_of(rows);
      work_left_ -= as_cost(rows * job_.sides * tile.columns * depth_of(group));
    }
  }

  TileJob& job_;
  const Index strip_, least_width_, unit_;
  const double threads_;
  double work_left_ = 0, work_for_later_ = 0;  // Work is cost without packing.
  double cost_per_work_ = 1, split_cost_ = 0;  // The latter is what ending a span in a tile adds.
  Index first_spans_ = 0;                      // How many have yet to be opened.
  double least_later_ = 0;                     // 0 if there are only first spans.
  double span_ = 0, room_ = 0;                 // The open span's size, and what it can still take.
};

}  // namespace

void partition(TileJob& job, int threads) { Partitioner(job, threads).run(); }

}  // namespace turnout::cpu
