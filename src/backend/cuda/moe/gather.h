#pragma once

#include "ops/gemm.h"

// A GPU's GEMMs cannot gather their rows, so a RowSource must first be permuted into a copy.

namespace turnout::cuda {

/// out[i] = source.matrix[source.picks[i]]. If `source` has places, rows of `out` that they do not
/// name may be left as they are.
void gather_into(const Context& context, const RowSource& source, const Tensor& out);
/// Returns the matrix itself if there are no picks, and otherwise a permuted copy in the workspace.
Tensor gathered(Context& context, const RowSource& source);

}  // namespace turnout::cuda
