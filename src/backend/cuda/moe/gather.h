#pragma once

#include "ops/gemm.h"

// The products read whole matrices, so rows that are picked must first be copied.

namespace turnout::cuda {

/// `source` has picks, and `out` its type. Rows that its places do not name may be left as they
/// are.
void gather_into(const Context& context, const RowSource& source, const Tensor& out);
/// The matrix itself, or a copy in the workspace.
Tensor gathered(Context& context, const RowSource& source);

}  // namespace turnout::cuda
