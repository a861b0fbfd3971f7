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
// the left one as so many more columns, and finishing the output as so much more depth. "Work"
// leaves out the first two.
constexpr Index kRightRows = 24, kOutputDepth = 24;
// A smaller first span is not worth waking a thread for, and smaller later ones would have many
// threads contend for the queue.
constexpr double kLeastSpan = 4e5, kLeastLaterSpan = 3e6;
// As parts of a thread's share: its first span if later ones follow, and a typical later one.
constexpr double kFirstPart = 0.75, kLaterPart = 0.1;

double as_cost(Index count) { return static_cast<double>(count); }

Index left_columns(const GemmProblem& group) {
  return group.base.left.lines_run_along_depth ? 8 : 24;
}

Index depth_of(const GemmProblem& group) {
  return group.base.depth + group.extra.depth + kOutputDepth;
}

}  // namespace

Partition::Partition(const TileJob& job, int threads)
    : job_(job),
      least_width_(job.epilogue != nullptr ? job.epilogue->column_unit : 1),
      unit_(std::max(job.kernel.panel_columns, least_width_)) {
  double work = 0;
  const GemmProblem* largest = nullptr;
  for (const GemmProblem& group : job.groups) {
    work += as_cost(group.rows * job.sides * job.columns) * as_cost(depth_of(group));
    if (largest == nullptr || group.rows > largest->rows) largest = &group;
  }
  if (work == 0) return;
  const double share = std::max(work / threads, kLeastSpan);
  // A later span packs its right operand anew, which must be little beside the span.
  const Index later_width = std::min(tile_width(*largest, kLaterPart * share), job.columns);
  const double least_later =
      std::max(4 * kRightRows * cost_of_row(*largest, later_width), kLeastLaterSpan);
  const bool has_later = threads > 1 && share > 6 * least_later;
  double end = add_bands(share, has_later ? kFirstPart * work : INFINITY);

  const int first_spans = static_cast<int>(std::clamp<double>(end / kLeastSpan, 1, threads));
  span_ends_.reserve(4 * static_cast<std::size_t>(threads));
  for (int span = 1; span < first_spans; ++span) span_ends_.push_back(end * span / first_spans);
  while (end < cost()) {
    span_ends_.push_back(end);
    end += std::max((cost() - end) / threads, least_later);
  }
  span_ends_.push_back(cost());
}

double Partition::cost_of_row(const GemmProblem& group, Index columns) const {
  return as_cost((job_.sides * columns + left_columns(group)) * depth_of(group));
}

// In a small span, a narrow, tall tile packs less than a wide, flat one. For a given area the cost
// is least at  columns² = area · left_columns / kRightRows,  if there are rows enough.
Index Partition::tile_width(const GemmProblem& group, double span) const {
  const MicroKernel& kernel = job_.kernel;
  const Index words = std::max<Index>(kernel.words(block_depth(kernel, group.base.depth)), 1);
  const Index fitting = std::min(kPackedWords / words, kMostBlockColumns) / job_.sides;
  const Index widest = even_piece(job_.columns, std::max(fitting / unit_ * unit_, unit_), unit_);

  const double area = span / as_cost(depth_of(group));
  const double columns = std::max(std::sqrt(area * as_cost(left_columns(group)) / kRightRows),
                                  area / as_cost(std::min(group.rows, kMostTileRows)));
  // Part of a panel leaves accumulators idle, so it is only for a span of a few strips.
  const bool is_tiny = area < as_cost(4 * kernel.strip_rows * unit_);
  const Index narrowest = std::max(kNarrowestTile, is_tiny ? least_width_ : unit_);
  const auto nearest = std::bit_floor(static_cast<std::uint64_t>(1.4 * columns) / job_.sides);
  return std::min(std::max(static_cast<Index>(nearest), narrowest), widest);
}

void Partition::add_band(Band band) {
  const Index columns = band.end_column - band.column;
  if (columns == 0) return;
  band.width = std::min(band.width, columns);
  band.start = cost();
  band.cost = as_cost(band.rows + kRightRows) * cost_of_row(job_.groups[band.group], band.width) *
              as_cost(columns) / as_cost(band.width);
  bands_.push_back(band);
}

// Tiles suit a first span until they have `first_work`, and then a later one. Returns the cost at
// which that is reached.
double Partition::add_bands(double share, double first_work) {
  std::optional<double> first_cost;
  bands_.reserve(job_.groups.size() + 8);
  for (Index number = 0; number < std::ssize(job_.groups); ++number) {
    const GemmProblem& group = job_.groups[number];
    const Index height = even_piece(group.rows, kMostTileRows, job_.kernel.strip_rows);
    for (Index row = 0; row < group.rows; row += height) {
      const Index rows = std::min(height, group.rows - row);
      Index wide = 0;  // The columns that are in tiles for first spans.
      if (!first_cost) {
        const Index width = tile_width(group, share);
        const double column_work = as_cost(rows * job_.sides * depth_of(group));
        const double wanted = std::min(first_work / column_work, as_cost(job_.columns));
        wide = std::min(round_up(static_cast<Index>(wanted) + 1, width), job_.columns);
        add_band({number, row, rows, 0, wide, width, 0, 0});
        if (wanted < as_cost(job_.columns))
          first_cost = cost() - bands_.back().cost * (1 - wanted / as_cost(wide));
        first_work = std::max(first_work - column_work * as_cost(job_.columns), 0.0);
      }
      if (wide == job_.columns) continue;
      add_band(
          {number, row, rows, wide, job_.columns, tile_width(group, kLaterPart * share), 0, 0});
    }
  }
  return first_cost.value_or(cost());
}

// It never falls as `cost` rises, so spans cover each output once.
Partition::Position Partition::position_at(double cost) const {
  if (cost >= this->cost()) return {std::ssize(bands_), 0, 0};
  const Index number =
      std::ranges::upper_bound(bands_, cost, {}, &Band::start) - bands_.begin() - 1;
  const Band& band = bands_[number];
  const Index all = band.end_column - band.column;
  const double passed = (cost - band.start) / band.cost * as_cost(all);
  const Index before = std::min(static_cast<Index>(passed), all - 1) / band.width * band.width;
  const double part = (passed - as_cost(before)) / as_cost(std::min(band.width, all - before));
  const Index strip = job_.kernel.strip_rows;
  const Index row = std::lround(part * as_cost(band.rows) / as_cost(strip)) * strip;
  // A sliver of a tile is not worth packing for.
  const Index sliver = std::min(kRightRows / 2, band.rows / 16);
  if (row < band.rows - sliver) return {number, before, row > sliver ? row : 0};
  return before + band.width < all ? Position{number, before + band.width, 0}
                                   : Position{number + 1, 0, 0};
}

Partition::Span Partition::span(Index number) const {
  return {position_at(number == 0 ? 0 : span_ends_[number - 1]), position_at(span_ends_[number])};
}

std::optional<OutputTile> Partition::take_tile(Span& span) const {
  if (span.first >= span.end) return std::nullopt;
  const auto [number, before, row] = span.first;
  const Band& band = bands_[number];
  const Index column = band.column + before;
  const Index columns = std::min(band.width, band.end_column - column);
  const bool is_last = number == span.end.band && before == span.end.column;
  span.first = column + columns < band.end_column ? Position{number, before + columns, 0}
                                                  : Position{number + 1, 0, 0};
  return OutputTile{band.group, band.row + row, (is_last ? span.end.row : band.rows) - row,
                    column,     columns,        round_up(columns, job_.kernel.panel_columns)};
}

}  // namespace turnout::cpu
