#pragma once

#include <algorithm>
#include <vector>

#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {

/// A run of elements in one of several contiguous tensors.
struct Piece {
  Index number, tensor, first, count;

  Row of(const Tensor& whole) const { return row_of(whole, 0) + first; }
};

/// Cuts tensors into pieces of a fixed size, so that one parallel loop serves them all.
class Pieces {
 public:
  static constexpr Index kElements = 8192;

  Pieces() = default;
  explicit Pieces(const Tensor& only) { add(only); }

  void add(const Tensor& tensor) {
    sizes_.push_back(tensor.elements());
    starts_.push_back(count() + ceil_div(tensor.elements(), kElements));
  }

  Index count() const { return starts_.back(); }

  void for_each(const Context& context, FunctionRef<void(const Piece&)> body,
                const Place& place = Place::current()) const {
    const auto run = [&](Index number, int) {
      const Index tensor = std::ranges::upper_bound(starts_, number) - starts_.begin() - 1;
      const Index first = (number - starts_[tensor]) * kElements;
      body({number, tensor, first, std::min(kElements, sizes_[tensor] - first)});
    };
    parallel_runs(context, count(), run, place);
  }

 private:
  std::vector<Index> sizes_;
  std::vector<Index> starts_{0};
};

}  // namespace turnout::cpu
