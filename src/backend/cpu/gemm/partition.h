#pragma once

#include <optional>

#include "backend/cpu/gemm/tile_worker.h"

namespace turnout::cpu {

/// How a grouped GEMM is shared among threads. Its tiles are laid end to end by estimated cost,
/// however unequal the groups are, and that line is cut into spans, between a tile's rows if need
/// be. Each thread's first span has most of its share. Later ones shrink, as in guided
/// self-scheduling, so that the threads end together even if some are slower.
///
/// Other threads wait while this is made, so it lists no tiles: each finds those of its own spans.
class Partition {
 public:
  /// A row of the tile that starts `column` into a band.
  struct Position {
    Index band, column, row;

    auto operator<=>(const Position&) const = default;
  };
  struct Span {
    Position first, end;
  };

  Partition(const TileJob& job, int threads);

  Index spans() const { return std::ssize(span_ends_); }
  Span span(Index number) const;
  /// Takes a span's first tile off it, if it has one.
  std::optional<OutputTile> take_tile(Span& span) const;

 private:
  // Tiles of one width, side by side.
  struct Band {
    Index group, row, rows, column, end_column, width;
    double start, cost;
  };

  Index tile_width(const GemmProblem& group, double span) const;
  double cost_of_row(const GemmProblem& group, Index columns) const;
  double cost() const { return bands_.empty() ? 0 : bands_.back().start + bands_.back().cost; }
  void add_band(Band band);
  double add_bands(double share, double first_work);
  Position position_at(double cost) const;

  const TileJob& job_;
  Index least_width_, unit_;
  std::vector<Band> bands_;
  std::vector<double> span_ends_;
};

}  // namespace turnout::cpu
