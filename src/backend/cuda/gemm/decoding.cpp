#include "backend/cuda/gemm/decoding.h"

#include "backend/cuda/gemm/decode_gemm.h"
#include "backend/cuda/gemm/operands.h"
#include "backend/cuda/gemm/weights.h"

namespace turnout::cuda {
namespace {

StridedLines lines_of(const Tensor& tensor) {
  return {plain_operand(tensor), static_cast<int>(tensor.size(tensor.ndim() - 1)),
          library_stride(tensor).has_value()};
}

}  // namespace

void multiply_decoding(const Context& context, const Tensor& input, const WeightView& weights,
                       const Index* offsets, const Tensor& out, float factor, Write write) {
  const auto multiply = [&]<class Lines>(const Tensor& rows, const Lines& lines,
                                         const Tensor& columns, bool adds) {
    using Kernel = DecodeGemm<Lines>;
    const Index groups = offsets != nullptr ? weights.size(0) : 1;
    launch(context, {ceil_div(columns.size(1), Kernel::kWarps), groups},
           Kernel{lines_of(rows), lines, rows_of(columns), rows.size(0), offsets, factor, adds});
  };
  const bool accumulates = write == Write::accumulate;
  if (!weights.is_quantized()) return multiply(input, lines_of(weights.dense()), out, accumulates);
  // The parts are columns of the output or, if transposed, of the input.
  for (Index first = 0; const QuantizedRows& part : weights.parts()) {
    const QuantizedLines lines{part_of(weights, part, 0), weights.dtype() == DType::bf16,
                               weights.is_transposed()};
    lines.is_transposed
        ? multiply(input.slice(1, first, part.rows()), lines, out, accumulates || first > 0)
        : multiply(input, lines, out.slice(1, first, part.rows()), accumulates);
    first += part.rows();
  }
}

}  // namespace turnout::cuda
