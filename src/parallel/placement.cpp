#include "parallel/placement.h"

#include <algorithm>

namespace turnout {

Range slice_of(const Mesh& mesh, Index rank, Index size, const Axes& axes) {
  return tile_of(size, ceil_div(size, mesh.size(axes)), mesh.index(rank, axes));
}

Index experts_per_rank(const Mesh& mesh, Index experts, const PartitionSpec& spec) {
  const auto major = std::ranges::find_if(spec[0], [&](Axis axis) { return mesh.size(axis) > 1; });
  if (major == spec[0].end() || *major != Axis::expert) return 0;
  const Index tiles = mesh.size(spec[0]);
  return ceil_div(experts, tiles) * (tiles / mesh.size(Axis::expert));
}

Placement::Placement(const Mesh& mesh, const Shape& shape, PartitionSpec spec, Index stage,
                     bool is_expert_parallel)
    : mesh_(mesh),
      shape_(shape),
      spec_(std::move(spec)),
      stage_(stage),
      experts_per_rank_(is_expert_parallel ? experts_per_rank(mesh, shape[0], spec_) : 0) {
  for (const Axis axis : batch_axes()) {
    const auto has_it = [&](const Axes& axes) { return std::ranges::count(axes, axis) > 0; };
    if (std::ranges::none_of(spec_, has_it)) {
      replicated_over_.push_back(axis);
    } else if (axis != Axis::expert || !is_expert_parallel) {
      gathered_over_.push_back(axis);
    }
  }
}

Box Placement::used(Index rank) const {
  Box box(shape_);
  if (experts_per_rank_ > 0) {
    box.narrow(0, tile_of(shape_[0], experts_per_rank_, mesh_.index(rank, Axis::expert)));
  }
  if (!is_on(rank)) box.narrow(0, {});
  return box;
}

Box Placement::stored(Index rank) const {
  Box box(shape_);
  for (int axis = 0; axis < shape_.ndim(); ++axis) {
    box.narrow(axis, slice_of(mesh_, rank, shape_[axis], spec_[axis]));
  }
  if (!is_on(rank)) box.narrow(0, {});
  return box;
}

// A small tensor goes to a few replicas, in pieces that are worth a message.
Range Placement::owned(Index rank) const {
  constexpr Index kSmallestPiece = 64;
  const Index elements = stored(rank).elements();
  return tile_of(elements, round_up(ceil_div(elements, replicas()), kSmallestPiece),
                 mesh_.index(rank, replicated_over_));
}

Range Placement::owned_among(Index rank, Range offsets) const {
  const Box box = stored(rank);
  const Range all = owned(rank);
  const auto position = [&](Index offset) {
    return std::clamp(box.position_of(offset), all.first, all.end());
  };
  return {position(offsets.first), position(offsets.end()) - position(offsets.first)};
}

Range Placement::ranks() const {
  const Index count = mesh_.ranks() / mesh_.size(Axis::stage);
  return {stage_ * count, count};
}

}  // namespace turnout
