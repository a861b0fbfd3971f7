// The micro-kernel: a strip of rows times a panel of columns, held in registers.

// With 32 registers: 24 sums, 4 vectors of the panel, 1 broadcast. With 16: 12, 2 and 1.
constexpr int kPanelVectors = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr Index kPanelColumns = kPanelVectors * kLanes;

template <bool kPairs>
HWY_INLINE Vector multiply_add(Vector left, Vector right, Vector sum) {
  if constexpr (kPairs) {
    const hn::Repartition<hwy::bfloat16_t, Floats> halves;
    Vector odd = hn::Zero(kFloats);  // Used only where the instruction is emulated.
    sum = hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(halves, left),
                                        hn::BitCast(halves, right), sum, odd);
    return hn::RearrangeToOddPlusEven(sum, odd);
  } else {
    return hn::MulAdd(left, right, sum);
  }
}

// Every loop over rows or vectors must be unrolled, or the sums leave their registers.
template <bool kPairs, int kRows, int kVectors>
HWY_NOINLINE void multiply_registers(const PackedLeft& left, const Word* HWY_RESTRICT panel,
                                     Index words, float* HWY_RESTRICT out, Index out_stride,
                                     bool accumulate) {
  const Index word_stride = left.word_stride;
  const Word* rows[kRows];
  Vector sums[kRows][kVectors];
  HWY_UNROLL(6)
  for (int r = 0; r < kRows; ++r) {
    rows[r] = left.data + r * left.row_stride;
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = hn::Zero(kFloats);
      if (v * kLanes % 16 == 0) __builtin_prefetch(out + r * out_stride + v * kLanes, 1);
    }
  }

  const Word* const end = panel + words * kPanelColumns;
  HWY_UNROLL(2)
  for (Index at = 0; panel != end; panel += kPanelColumns, at += word_stride) {
    Vector columns[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = hn::Load(kFloats, panel + v * kLanes);
    }
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r) {
      const Vector word = splat(rows[r][at]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = multiply_add<kPairs>(word, columns[v], sums[r][v]);
      }
    }
  }

  HWY_UNROLL(6)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      float* target = out + r * out_stride + v * kLanes;
      if (accumulate) sums[r][v] = hn::Add(sums[r][v], hn::LoadU(kFloats, target));
      hn::StoreU(sums[r][v], kFloats, target);
    }
  }
}

// Steps down to the instance for a strip or panel that is not full.
template <bool kPairs, int kRows = kStripRows, int kVectors = kPanelVectors, class... Args>
HWY_INLINE void multiply_edge(Index rows, Index vectors, const Args&... args) {
  if constexpr (kRows > 1 && kVectors == kPanelVectors) {
    if (rows < kRows) return multiply_edge<kPairs, kRows - 1, kVectors>(rows, vectors, args...);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_edge<kPairs, kRows, kVectors - 1>(rows, vectors, args...);
    }
  }
  multiply_registers<kPairs, kRows, kVectors>(args...);
}

// A strip stays in the first-level cache while the panels stream from the second.
template <bool kPairs>
void multiply(const PackedLeft& left, const PackedRight& right, Index words, const Tile& out,
              bool accumulate) {
  PackedLeft strip = left;
  for (Index row = 0; row < out.rows; row += kStripRows) {
    strip.data = left.data + row / kStripRows * left.strip_stride;
    const Word* panel = right.data;
    for (Index column = 0; column < out.columns; column += kPanelColumns) {
      multiply_edge<kPairs>(out.rows - row, ceil_div(out.columns - column, kLanes), strip, panel,
                            words, out.row(row) + column, out.stride, accumulate);
      panel += right.panel_stride;
    }
  }
}
