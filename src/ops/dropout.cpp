#include "ops/dropout.h"

#include "ops/checks.h"
#include "ops/kernels.h"

namespace turnout {

MaskDraws DropoutMask::draws(Index width) const {
  return {random, static_cast<std::uint32_t>(std::lround(rate * 0x1p16)),
          ceil_div(width, MaskDraws::kColumns)};
}

void apply_mask(Context& context, const DropoutMask& mask, const Tensor& input, const Tensor& out,
                Write write) {
  const Index rows = input.size(0);
  check_rows("input", input, {rows, input.size(1)});
  check_rows("out", out, input.shape());
  check_dense("token_indices", mask.token_indices, DType::i64,
              {mask.row_token ? mask.token_indices.size(0) : rows});
  if (mask.row_token) check_dense("row_token", mask.row_token, DType::i64, {rows});
  kernels_of(context).apply_mask(context, mask, input, out, write);
}

Tensor masked(Context& context, const DropoutMask& mask, const Tensor& input) {
  const Tensor out = context.workspace().allocate("dropout.masked", input.dtype(), input.shape());
  apply_mask(context, mask, input, out);
  return out;
}

}  // namespace turnout
