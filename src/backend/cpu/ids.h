#pragma once

#include "backend/cpu/backend.h"
#include "core/error.h"

namespace turnout::cpu {

/// Checks that every value of the contiguous i64 `ids` is in [lowest, limit).
inline void check_ids(const Context& context, std::string_view name, const Tensor& ids,
                      Index lowest, Index limit) {
  if (context.is_dry_run()) return;
  for (Index i = 0, count = ids.elements(); i < count; ++i) {
    const Index id = ids.data<Index>()[i];
    if (id < lowest || id >= limit) refuse("{}[{}] is {}, outside 0 to {}", name, i, id, limit - 1);
  }
}

}  // namespace turnout::cpu
