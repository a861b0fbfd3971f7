#pragma once

#include "backend/cuda/rowwise/heads.h"
#include "backend/cuda/rowwise/packs.h"

namespace turnout::cuda {

/// out[row] += weight · bias[the row's expert]. A cell is a pack.
struct AddExpertBias {
  Rows bias, out;
  const Index* offsets;
  Index experts;
  const float* route_weights;  // Null means all ones.
  const Index* row_route;

  TURNOUT_DEVICE void operator()(Index row, int cell) const {
    if (row >= offsets[experts]) return;
    Index expert = 0;  // The last one that starts at this row or before it.
    for (Index end = experts; end - expert > 1;) {
      const Index middle = (expert + end) / 2;
      (offsets[middle] <= row ? expert : end) = middle;
    }
    const Index column = Index{cell} * kPackElements;
    const float weight = route_weights != nullptr ? route_weights[row_route[row]] : 1;
    out.write(row, column, packs::times(bias.load(expert, column), weight), true);
  }
};

}  // namespace turnout::cuda
