#include "parallel/mesh.h"

#include <fmt/ranges.h>

namespace turnout {

Axes batch_axes() { return {Axis::data, Axis::fsdp, Axis::expert}; }

Index Mesh::stride(Axis axis) const {
  Index product = 1;
  for (std::size_t minor = static_cast<int>(axis) + 1; minor < sizes.size(); ++minor) {
    product *= sizes[minor];
  }
  return product;
}

Index Mesh::size(const Axes& axes) const {
  Index product = 1;
  for (const Axis axis : axes) product *= size(axis);
  return product;
}

Index Mesh::index(Index rank, const Axes& axes) const {
  Index position = 0;
  for (const Axis axis : axes) position = position * size(axis) + index(rank, axis);
  return position;
}

Index Mesh::moved(Index rank, Axis axis, Index position) const {
  return rank + (position - index(rank, axis)) * stride(axis);
}

std::vector<Index> Mesh::group(Index rank, const Axes& axes) const {
  std::vector<Index> members{rank};
  for (const Axis axis : axes) {
    std::vector<Index> wider;
    for (const Index member : members) {
      for (Index i = 0; i < size(axis); ++i) wider.push_back(moved(member, axis, i));
    }
    members = std::move(wider);
  }
  return members;
}

std::string Mesh::to_string() const {
  std::vector<std::string> words;
  for (const Axis axis : kAxes) {
    if (size(axis) > 1) words.push_back(fmt::format("{}={}", name_of(axis), size(axis)));
  }
  return words.empty() ? "one rank" : fmt::format("{}", fmt::join(words, " "));
}

}  // namespace turnout
