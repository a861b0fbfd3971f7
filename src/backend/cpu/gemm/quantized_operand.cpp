#include "backend/cpu/gemm/quantized_operand.h"

namespace turnout::cpu {
namespace {

// A rectangle of the matrix as it is stored, widened to whole runs.
struct StoredRectangle {
  StoredRectangle(const QuantizedOperand& operand, Index outer, Index depth) : of(operand) {
    const bool is_transposed = of.weight->is_transposed();
    const Index column = is_transposed ? of.first_outer : of.first_depth;
    first_row = is_transposed ? of.first_depth : of.first_outer;
    rows = is_transposed ? depth : outer;
    lead = column % kQuantRun;
    first_column = column - lead;
    columns = std::min(round_up(lead + (is_transposed ? outer : depth), kQuantRun),
                       of.weight->stored_shape()[2] - first_column);
  }

  // Its rows from `done` on, as far as they lie in one part.
  QuantizedBlock block_after(Index done) const {
    Index row = first_row + done;
    const QuantizedRows* part = of.weight->parts().data();
    for (; row >= part->rows(); ++part) row -= part->rows();
    return {.format = of.weight->format(),
            .codes = part->codes_of(of.expert),
            .scales = part->scales.row(of.expert),
            .code_stride = part->codes.stride(1),
            .scale_stride = part->scales.stride(1),
            .first_row = row,
            .rows = std::min(rows - done, part->rows() - row),
            .first_column = first_column,
            .columns = columns};
  }

  const QuantizedOperand& of;
  Index first_row, rows, first_column, columns;
  Index lead;  // The columns before the first that was asked for.
};

// An odd number of runs spreads the lines over the cache's sets.
Index line_stride_for(Index columns) { return (ceil_div(columns, kQuantRun) | 1) * kQuantRun; }

}  // namespace

Index QuantizedOperand::scratch_floats(Index most_side) {
  return most_side * line_stride_for(most_side + kQuantRun);
}

Operand QuantizedOperand::dequantize(const Simd& simd, Index outer, Index depth,
                                     float* scratch) const {
  const StoredRectangle stored(*this, outer, depth);
  const Operand lines{{scratch, weight->dtype()}, line_stride_for(stored.columns)};
  for (Index done = 0; done < stored.rows;) {
    const QuantizedBlock block = stored.block_after(done);
    simd.dequantize(block, lines.from(done, 0));
    done += block.rows;
  }
  const Operand wanted = lines.from(0, stored.lead);
  return weight->is_transposed() ? wanted.transposed() : wanted;
}

bool QuantizedOperand::multiply_row(const Simd& simd, Row left, Index outer, Index depth,
                                    float* sums, bool accumulate) const {
  if (simd.multiply_codes == nullptr || !left.is_bf16 || weight->dtype() != DType::bf16 ||
      depth % kQuantRun != 0) {
    return false;
  }
  const StoredRectangle stored(*this, outer, depth);
  for (Index done = 0; done < stored.rows;) {
    const QuantizedBlock block = stored.block_after(done);
    simd.multiply_codes(left.data, block, sums + done, accumulate);
    done += block.rows;
  }
  return true;
}

std::array<Prefetcher::Runs, 2> QuantizedOperand::runs(Index outer, Index depth) const {
  const QuantizedBlock block = StoredRectangle(*this, outer, depth).block_after(0);
  const QuantFormat& format = block.format;
  const Index scale_bytes = size_of(format.scale);
  const Index first_scale = block.first_row / format.block_rows * block.scale_stride +
                            block.first_column / format.block_columns;
  return {{{.start = std::bit_cast<std::uintptr_t>(block.codes) +
                     block.first_row * block.code_stride + format.row_bytes(block.first_column),
            .stride = block.code_stride,
            .bytes = format.row_bytes(block.columns),
            .count = block.rows},
           {.start = std::bit_cast<std::uintptr_t>(block.scales) + first_scale * scale_bytes,
            .stride = block.scale_stride * scale_bytes,
            .bytes = ceil_div(block.columns, format.block_columns) * scale_bytes,
            .count = ceil_div(block.rows, format.block_rows)}}};
}

}  // namespace turnout::cpu
