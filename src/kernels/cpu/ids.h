#pragma once

#include "core/error.h"
#include "kernels/checks.h"
#include "kernels/context.h"

namespace turnout::cpu {

/// Checks that `ids` is i64 [count], with every value in [lowest, limit).
inline void check_ids(const Context& context, std::string_view name, const Tensor& ids, Index count,
                      Index lowest, Index limit) {
  check_dense(name, ids, DType::i64, {count});
  if (context.device() == Device::none) return;
  for (Index i = 0; i < count; ++i) {
    const Index id = ids.data<Index>()[i];
    if (id < lowest || id >= limit) refuse("{}[{}] is {}, outside 0 to {}", name, i, id, limit - 1);
  }
}

}  // namespace turnout::cpu
