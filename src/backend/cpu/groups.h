#pragma once

#include "backend/cpu/backend.h"
#include "core/error.h"
#include "ops/checks.h"

namespace turnout::cpu {

/// A checked tensor of offsets, which cuts rows into consecutive groups.
class Groups {
 public:
  Groups(const Context& context, const Tensor& offsets, Index rows)
      : offsets_(offsets.data<Index>()), count_(check_offsets(offsets)) {
    if (!context.is_dry_run()) check_offset_values("offsets", offsets, rows);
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
