#include "ops/permute.h"

#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {

void place_routes(Context& context, const Tensor& chosen, const Tensor& pieces, Index first_token,
                  const Tensor& places) {
  check_dense("chosen", chosen, DType::i64, {chosen.size(0), chosen.size(1)});
  check_dense("pieces", pieces, DType::i64, {std::max<Index>(pieces.size(0), 1), 2});
  check_dense("places", places, DType::i64, chosen.shape());
  kernels_of(context).place_routes(context, chosen, pieces, first_token, places);
}

void find_destinations(Context& context, const Tensor& chosen, Index experts_per_rank, bool to_all,
                       const Tensor& destinations, const Tensor& counts) {
  check_dense("chosen", chosen, DType::i64, {chosen.size(0), chosen.size(1)});
  check_dense("destinations", destinations, DType::i64, {chosen.size(0), destinations.size(1)});
  check_dense("counts", counts, DType::i64, {counts.size(0), 2});
  kernels_of(context).find_destinations(context, chosen, experts_per_rank, to_all, destinations,
                                        counts);
}

void keep_own_routes(Context& context, const Tensor& chosen, Index first, Index count) {
  check_dense("chosen", chosen, DType::i64, chosen.shape());
  kernels_of(context).keep_own_routes(context, chosen, first, count);
}

void gather_rows(Context& context, const Tensor& input, const Tensor& picks, const Tensor& out) {
  check_dense("out", out, input.dtype(), {out.size(0), input.size(1)});
  check_dense("input", input, out.dtype(), input.shape());
  check_dense("picks", picks, DType::i64, {out.size(0)});
  kernels_of(context).gather_rows(context, input, picks, out);
}

void sum_rows(Context& context, const Tensor& rows, const Tensor& picks, const Tensor& out,
              Write write) {
  check_rows("rows", rows, rows.shape());
  check_rows("out", out, {picks.size(0), rows.size(1)});
  check_dense("picks", picks, DType::i64, {picks.size(0), picks.size(1)});
  kernels_of(context).sum_rows(context, rows, picks, out, write);
}

}  // namespace turnout
