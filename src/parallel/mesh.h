#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/integers.h"

namespace turnout {

enum class Axis : std::uint8_t { stage, data, fsdp, expert };
constexpr std::array kAxes{Axis::stage, Axis::data, Axis::fsdp, Axis::expert};
constexpr std::array<std::string_view, kAxes.size()> kAxisNames{"stage", "data", "fsdp", "expert"};

constexpr std::string_view name_of(Axis axis) { return kAxisNames[static_cast<int>(axis)]; }

/// A list of mesh axes, from major to minor.
using Axes = std::vector<Axis>;

/// The axes that the batch is split over. They are also those that can shard a tensor.
Axes batch_axes();

/// Ranks on a grid, row-major.
struct Mesh {
  std::array<Index, kAxisNames.size()> sizes{1, 1, 1, 1};

  Index size(Axis axis) const { return sizes[static_cast<int>(axis)]; }
  Index& size(Axis axis) { return sizes[static_cast<int>(axis)]; }
  Index size(const Axes& axes) const;
  Index ranks() const { return size(Axis::stage) * stride(Axis::stage); }

  Index index(Index rank, Axis axis) const { return rank / stride(axis) % size(axis); }
  /// The rank's position in the sub-grid of these axes, counted row-major.
  Index index(Index rank, const Axes& axes) const;
  /// The rank that differs from `rank` only in being at `position` on the axis.
  Index moved(Index rank, Axis axis, Index position) const;
  /// The process group: the ranks that differ from `rank` only along these axes, in order.
  std::vector<Index> group(Index rank, const Axes& axes) const;

  /// For example "data=2 expert=4", leaving out axes of one rank.
  std::string to_string() const;
  bool operator==(const Mesh&) const = default;

 private:
  Index stride(Axis axis) const;
};

}  // namespace turnout
