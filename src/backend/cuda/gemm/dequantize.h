#pragma once

#include "backend/cuda/views.h"
#include "ops/quant_format.h"

namespace turnout::cuda {

/// One part of several experts' quantised matrices.
struct QuantizedPart {
  QuantFormat format;
  /// The 16 levels as two words of bytes, since an array that is indexed would leave the registers.
  std::uint64_t low_levels, high_levels;
  float unit;
  const std::uint8_t* codes;
  const void* scales;
  int rows, columns, scale_rows, scale_columns;  // Of one expert's part.

  TURNOUT_DEVICE float value_of(const std::uint8_t* row, int column) const {
    if (format.code == CodeType::int8) return static_cast<std::int8_t>(row[column]);
    if (format.code == CodeType::e4m3) return value_of_e4m3(row[column]);
    const int code = row[column / 2] >> (column % 2 * 4) & 15;
    const std::uint64_t levels = code < 8 ? low_levels : high_levels;
    return static_cast<float>(static_cast<std::int8_t>(levels >> (code % 8 * 8))) * unit;
  }

  TURNOUT_DEVICE float scale_of(int expert, int row, int column) const {
    const Index scale_row = Index{expert} * scale_rows + row / static_cast<int>(format.block_rows);
    return scale_at(scales, format.scale,
                    scale_row * scale_columns + column / static_cast<int>(format.block_columns));
  }

  TURNOUT_DEVICE const std::uint8_t* codes_of(int expert, int row) const {
    return codes + (Index{expert} * rows + row) * format.row_bytes(columns);
  }

  /// Eight rows of one column.
  TURNOUT_DEVICE Pack load_down(int expert, int row, int column) const {
    Pack pack;
    TURNOUT_UNROLL
    for (int i = 0; i < kPackElements; ++i) {
      pack[i] = row + i < rows ? value_of(codes_of(expert, row + i), column) *
                                     scale_of(expert, row + i, column)
                               : 0;
    }
    return pack;
  }

  /// As Rows::load.
  TURNOUT_DEVICE Pack load(int expert, int row, int column) const {
    const float scale = scale_of(expert, row, column);
    const std::uint8_t* own = codes_of(expert, row);
    Pack pack;
    TURNOUT_UNROLL
    for (int i = 0; i < kPackElements; ++i)
      pack[i] = column + i < columns ? value_of(own, column + i) * scale : 0;
    return pack;
  }
};

/// Dequantises a pack of such a part. It is a step of ForEachCell, whose rows go through the
/// experts' in turn.
struct DequantizePack {
  QuantizedPart part;
  Rows out;        // The part's rows of the first expert.
  Index out_rows;  // In an expert's whole matrix.

  TURNOUT_DEVICE void operator()(Index line, int cell) const {
    const int expert = static_cast<int>(line) / part.rows, row = static_cast<int>(line) % part.rows;
    const int column = cell * kPackElements;
    out.store(expert * out_rows + row, column, part.load(expert, row, column));
  }
};

}  // namespace turnout::cuda
