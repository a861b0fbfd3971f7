#pragma once

#include <array>

#include "core/function_ref.h"
#include "core/tensor.h"

namespace turnout {

struct Range {
  Index first = 0, count = 0;

  Index end() const { return first + count; }
  bool operator==(const Range&) const = default;
};

/// Tile `index` when `size` is cut every `width`. As in XLA, the last tiles are short or empty.
Range tile_of(Index size, Index width, Index index);

/// A rectangular part of a tensor. An "offset" counts the whole tensor's elements and a "position"
/// the box's, both row-major, so a range of offsets covers one range of positions.
class Box {
 public:
  explicit Box(const Shape& whole);

  void narrow(int axis, Range range) { ranges_[axis] = range; }
  Range range(int axis) const { return ranges_[axis]; }
  Shape shape() const;
  Index elements() const;

  /// This box within `tensor`, which holds `outer`.
  Tensor view(const Tensor& tensor, const Box& outer) const;

  /// How many of the box's elements have a lower offset.
  Index position_of(Index offset) const;
  /// Cuts `positions` where their offsets jump, and gives each run with its first offset.
  void for_each_run(Range positions, FunctionRef<void(Range, Index)> visit) const;

 private:
  Index offset_of(Index position) const;

  Shape whole_;
  std::array<Range, Shape::kMaxDims> ranges_{};
};

}  // namespace turnout
