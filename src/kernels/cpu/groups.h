#pragma once

#include "core/error.h"
#include "kernels/checks.h"
#include "kernels/context.h"

namespace turnout::cpu {

/// A checked tensor of offsets, which cuts rows into consecutive groups.
class Groups {
 public:
  Groups(const Context& context, const Tensor& offsets, Index rows,
         std::string_view name = "offsets")
      : offsets_(offsets.data<Index>()), count_(check_offsets(offsets)) {
    if (context.device() == Device::none) return;
    require(offsets_[0] == 0, "offsets must start at 0, not {}", offsets_[0]);
    for (Index group = 0; group < count_; ++group) {
      require(offsets_[group + 1] >= offsets_[group],
              "{} fall from {} to {} at group {}; give running totals, not sizes", name,
              offsets_[group], offsets_[group + 1], group);
    }
    require(end() <= rows, "{} end at {}, but there are only {} rows", name, end(), rows);
  }

  Index count() const { return count_; }
  Index first(Index group) const { return offsets_[group]; }
  Index rows(Index group) const { return offsets_[group + 1] - offsets_[group]; }
  Index end() const { return offsets_[count_]; }

 private:
  const Index* offsets_;
  Index count_;
};

}  // namespace turnout::cpu
