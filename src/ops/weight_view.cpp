#include "ops/weight_view.h"

#include "core/error.h"
#include "ops/checks.h"

namespace turnout {

WeightView::WeightView(const QuantFormat& format, std::vector<QuantizedRows> parts, Index columns,
                       DType dtype)
    : format_(format), parts_(std::move(parts)), dtype_(dtype) {
  expect(!parts_.empty() && (dtype == DType::f32 || dtype == DType::bf16));
  expect(format.block_rows > 0 && format.block_columns > 0 &&
         format.block_columns % kQuantRun == 0);
  expect(format.scale == DType::f32 || format.scale == DType::bf16 || format.scale == DType::u8);
  const Index experts = parts_.front().codes.size(0);
  Index rows = 0;
  for (const QuantizedRows& part : parts_) {
    check_dense("codes", part.codes, DType::u8, {experts, part.rows(), format.row_bytes(columns)});
    check_dense("scales", part.scales, format.scale,
                {experts, ceil_div(part.rows(), format.block_rows),
                 ceil_div(columns, format.block_columns)});
    if (part.addresses) check_dense("addresses", part.addresses, DType::i64, {experts});
    rows += part.rows();
  }
  stored_shape_ = {experts, rows, columns};
}

Shape WeightView::shape() const {
  if (!is_quantized()) return dense_.shape();
  const Shape& stored = stored_shape_;
  return is_transposed_ ? Shape{stored[0], stored[2], stored[1]} : stored;
}

WeightView WeightView::transposed() const {
  if (!is_quantized()) return dense_.transposed();
  WeightView view = *this;
  view.is_transposed_ = !is_transposed_;
  return view;
}

const Tensor& WeightView::dense() const {
  expect(!is_quantized());
  return dense_;
}

}  // namespace turnout
