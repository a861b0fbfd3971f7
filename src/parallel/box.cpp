#include "parallel/box.h"

#include <algorithm>

namespace turnout {

Range tile_of(Index size, Index width, Index index) {
  const Index first = std::min(index * width, size);
  return {first, std::min(width, size - first)};
}

Box::Box(const Shape& whole) : whole_(whole) {
  for (int axis = 0; axis < whole.ndim(); ++axis) ranges_[axis] = {0, whole[axis]};
}

Shape Box::shape() const {
  Shape sizes = whole_;
  for (int axis = 0; axis < whole_.ndim(); ++axis) sizes = sizes.with(axis, ranges_[axis].count);
  return sizes;
}

Index Box::elements() const { return shape().elements(); }

Tensor Box::view(const Tensor& tensor, const Box& outer) const {
  Tensor part = tensor;
  for (int axis = 0; axis < whole_.ndim(); ++axis) {
    part = part.slice(axis, ranges_[axis].first - outer.ranges_[axis].first, ranges_[axis].count);
  }
  return part;
}

Index Box::position_of(Index offset) const {
  Index whole_stride = whole_.elements();
  Index stride = elements();
  Index position = 0;
  for (int axis = 0; axis < whole_.ndim() && stride > 0; ++axis) {
    whole_stride /= whole_[axis];
    stride /= ranges_[axis].count;
    const Index index = offset / whole_stride - ranges_[axis].first;
    position += std::clamp<Index>(index, 0, ranges_[axis].count) * stride;
    if (index < 0 || index >= ranges_[axis].count) break;
    offset %= whole_stride;
  }
  return position;
}

Index Box::offset_of(Index position) const {
  Index offset = 0;
  Index whole_stride = 1;
  for (int axis = whole_.ndim() - 1; axis >= 0; --axis) {
    offset += (ranges_[axis].first + position % ranges_[axis].count) * whole_stride;
    position /= ranges_[axis].count;
    whole_stride *= whole_[axis];
  }
  return offset;
}

void Box::for_each_run(Range positions, FunctionRef<void(Range, Index)> visit) const {
  Index run = 1;
  for (int axis = whole_.ndim() - 1; axis >= 0; --axis) {
    run *= ranges_[axis].count;
    if (ranges_[axis].count < whole_[axis]) break;
  }
  for (Index at = positions.first; at < positions.end();) {
    const Index count = std::min(run - at % run, positions.end() - at);
    visit({at, count}, offset_of(at));
    at += count;
  }
}

}  // namespace turnout
