#include "backend/cuda/rowwise/column_sums.h"

#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {

// The first stage reduces runs of rows to partial sums, and the second reduces those.
void sum_column_products(Context& context, const Tensor& terms, const Tensor& factors,
                         const Tensor& sums, Write write) {
  constexpr Index kLeastRun = 128, kMostRuns = 256;
  const Index rows = terms.size(0), width = terms.size(1);
  const Index tiles = ceil_div(width, SumColumnRuns::kColumns);
  const Index runs = std::min(ceil_div(rows, kLeastRun), kMostRuns);
  const Arena::Scope scope(context.workspace());
  SumColumnRuns last{rows_of(terms), rows_of(factors),          rows_of(sums), rows,
                     rows,           write == Write::accumulate};
  if (runs > 1) {
    const Rows partials =
        rows_of(context.workspace()
                    .allocate("partial sums", DType::f32, {runs, round_up(width, kPackElements)})
                    .slice(1, 0, width));
    launch(context, {tiles, runs},
           SumColumnRuns{last.terms, last.factors, partials, rows, ceil_div(rows, runs), false});
    last = {partials, {}, last.out, runs, runs, last.accumulates};
  }
  launch(context, {tiles}, last);
}

void sum_columns(Context& context, const Tensor& d_out, const Tensor& d_bias, Write write) {
  sum_column_products(context, d_out, {}, d_bias, write);
}

}  // namespace turnout::cuda
