#pragma once

#include "backend/cuda/row_spread.h"

namespace turnout::cuda {

/// out = the sum of `count` matrices, in order, plus a bias. It is split-K's reduction, and with a
/// count of 1 a type conversion.
struct SumGemmParts {
  Rows parts;  // [count · rows, width]. It may be `out`.
  Rows bias;   // It may be absent.
  Rows out;
  Index count, rows;
  bool accumulates;
  RowSpread spread;

  TURNOUT_DEVICE void operator()(Index i) const {
    const Index row = spread.row(i);
    for (Index column = spread.first_column(i); column < out.width;
         column += spread.column_step()) {
      Pack sum = parts.load(row, column);
      for (Index part = 1; part < count; ++part) add(sum, parts.load(part * rows + row, column));
      if (bias.data != nullptr) add(sum, bias.load(0, column));
      out.write(row, column, sum, accumulates);
    }
  }

  static TURNOUT_DEVICE void add(Pack& sum, const Pack& term) {
    TURNOUT_UNROLL
    for (int j = 0; j < kPackElements; ++j) sum[j] += term[j];
  }
};

}  // namespace turnout::cuda
