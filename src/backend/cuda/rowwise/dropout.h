#pragma once

#include "backend/cuda/rowwise/heads.h"
#include "ops/dropout.h"

namespace turnout::cuda {

/// The step of `apply_mask`. A cell is a pack.
struct MaskPack {
  Rows input, out;
  MaskDraws draws;
  const Index* token_indices;
  const Index* row_token;  // Null means that the rows are the tokens.
  bool accumulates;

  TURNOUT_DEVICE void operator()(Index row, int cell) const {
    const Index token_index = token_indices[row_token != nullptr ? row_token[row] : row];
    const Index column = Index{cell} * kPackElements;
    Pack pack = input.load(row, column);
    TURNOUT_UNROLL
    for (int first = 0; first < kPackElements; first += MaskDraws::kColumns) {
      const std::uint64_t drawn = draws.draw(token_index, column + first);
      TURNOUT_UNROLL
      for (int i = 0; i < MaskDraws::kColumns; ++i) {
        if (!draws.keeps(drawn, i)) pack[first + i] = 0;
      }
    }
    out.write(row, column, pack, accumulates);
  }
};

}  // namespace turnout::cuda
