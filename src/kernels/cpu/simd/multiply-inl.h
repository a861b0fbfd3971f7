// The micro-kernel: a strip of rows times a panel of columns, held in registers.

// With 32 registers: 24 sums, 4 vectors of the panel, 1 broadcast. With 16: 12, 2 and 1.
constexpr int kPanelVectors = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr Index kPanelColumns = kPanelVectors * kLanes;
// About a cache line for each 12 cycles, which is as fast as one core can read memory.
constexpr int kLinesPerTwoWords = kPanelVectors / 2;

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

struct Strip {
  const Word* rows[kStripRows];
  Index word_stride;
};

// Every loop over rows or vectors must be unrolled, or the sums leave their registers.
template <bool kPairs, int kRows, int kVectors>
HWY_NOINLINE void multiply_registers(const Strip& strip, const Word* HWY_RESTRICT panel,
                                     Index panel_step, Index words, float* HWY_RESTRICT out,
                                     Index out_stride, bool accumulate, Lookahead* ahead) {
  const Index word_stride = strip.word_stride;
  const Word* rows[kRows];
  Vector sums[kRows][kVectors];
  HWY_UNROLL(6)
  for (int r = 0; r < kRows; ++r) {
    rows[r] = strip.rows[r];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(kFloats);
  }

  Index at = 0;
  const auto add_word = [&]() HWY_ATTR __attribute__((always_inline)) {
    Vector columns[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) columns[v] = hn::Load(kFloats, panel + v * kLanes);
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r) {
      Word word;  // An operand that is read in place may be bf16.
      hwy::CopyBytes<sizeof word>(rows[r] + at, &word);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = multiply_add<kPairs>(splat(word), columns[v], sums[r][v]);
      }
    }
    panel += panel_step;
    at += word_stride;
    // Keeps the compiler from deriving more counters than there are registers for.
    asm("" : "+r"(panel), "+r"(at));
  };
  if (words % 2 != 0) add_word();

  for (const Word* const end = panel + words / 2 * 2 * panel_step; panel != end;) {
    ahead->prefetch<kLinesPerTwoWords>();

    add_word();
    add_word();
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

// Overwrites a whole panel's width of one row. Streaming part of a cache line would be slow.
template <class Element>
HWY_INLINE void write_panel_row(const float* sums, Element* out, bool streams) {
  const hn::Repartition<Element, Floats> elements;
  constexpr Index kStep = hn::MaxLanes(elements);
  streams = streams && kPanelColumns * sizeof(Element) % 64 == 0;
  HWY_UNROLL(4)
  for (Index at = 0; at < kPanelColumns; at += kStep) {
    const auto values = [&]() HWY_ATTR {
      const Vector low = hn::LoadU(kFloats, sums + at);
      if constexpr (kStep == kLanes) {
        return low;
      } else {
        return hn::OrderedDemote2To(elements, low, hn::LoadU(kFloats, sums + at + kLanes));
      }
    }();
    if (streams) {
      hn::Stream(hn::BitCast(kFloats, values), kFloats, reinterpret_cast<float*>(out + at));
    } else {
      hn::StoreU(values, elements, out + at);
    }
  }
}

HWY_INLINE void deliver(const Tile& sums, const Delivery to, Row first) {
  if (sums.columns < kPanelColumns || to.accumulates) {
    for (Index r = 0; r < sums.rows; ++r) {
      scale(sums.row(r), 1, first + r * to.stride, sums.columns, to.accumulates);
    }
  } else if (first.is_bf16) {
    auto* out = static_cast<hwy::bfloat16_t*>(first.data);
    for (Index r = 0; r < sums.rows; ++r) {
      write_panel_row(sums.row(r), out + r * to.stride, to.streams);
    }
  } else {
    auto* out = static_cast<float*>(first.data);
    for (Index r = 0; r < sums.rows; ++r) {
      write_panel_row(sums.row(r), out + r * to.stride, to.streams);
    }
  }
}

// A strip stays in the first-level cache while the panels stream from the second. Delivering a
// panel at a time spreads the stores out, so that they drain during the next one's arithmetic.
template <bool kPairs>
void multiply(const PackedLeft& left, const PackedRight& right, Index words, const Tile& sums,
              bool accumulate, Lookahead& ahead, const Delivery* delivery) {
  for (Index row = 0; row < sums.rows; row += kStripRows) {
    const Index rows = std::min(kStripRows, sums.rows - row);
    Strip strip{{}, left.word_stride};
    for (Index r = 0; r < rows; ++r) strip.rows[r] = left.row(row, r);
    const Word* panel = right.data;
    for (Index column = 0; column < sums.columns; column += kPanelColumns) {
      const Tile tile{sums.row(row) + (delivery != nullptr && !accumulate ? 0 : column),
                      sums.stride, rows, std::min(kPanelColumns, sums.columns - column)};
      multiply_edge<kPairs>(rows, ceil_div(tile.columns, kLanes), strip, panel, right.word_stride,
                            words, tile.data, tile.stride, accumulate, &ahead);
      if (delivery != nullptr)
        deliver(tile, *delivery, delivery->start + (row * delivery->stride + column));
      panel += right.panel_stride;
    }
  }
}
