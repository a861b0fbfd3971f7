#pragma once

#include <span>

#include "backend/cpu/backend.h"
#include "core/error.h"

namespace turnout::cpu {

/// Checks that every value of the contiguous i64 `ids` is in [lowest, limit).
inline void check_ids(const Context& context, std::string_view name, const Tensor& ids,
                      Index lowest, Index limit) {
  if (context.is_dry_run()) return;
  const std::span values(ids.data<Index>(), ids.elements());
  // Other threads wait meanwhile, so the first loop is one that vectorises: a sign bit is set if
  // either difference is negative.
  const auto low = static_cast<std::uint64_t>(lowest), high = static_cast<std::uint64_t>(limit - 1);
  std::uint64_t signs = 0;
  for (const std::uint64_t id : values) signs |= (id - low) | (high - id);
  for (Index i = 0; signs >> 63 != 0 && i < std::ssize(values); ++i) {
    const Index id = values[i];
    if (id < lowest || id >= limit) refuse("{}[{}] is {}, outside 0 to {}", name, i, id, limit - 1);
  }
}

}  // namespace turnout::cpu
