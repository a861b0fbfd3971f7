// The micro-kernel: a strip of rows times a panel of columns, held in registers.

// With 32 registers: 24 sums, 4 vectors of the panel, 1 broadcast. With 16: 12, 2 and 1.
constexpr int kPanelVectors = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr Index kPanelColumns = kPanelVectors * kLanes;
// This prefetches about a cache line in 12 cycles, which is as fast as one core can read memory.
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

// The micro-kernel's arguments that stay the same from one panel to the next.
struct Strip {
  const Word* rows[kStripRows];
  Index word_stride, panel_step, words, sum_stride;
  bool accumulate;
};

// Multiplies a strip by a panel, and calls finish(vectors) for each row in order. Every loop over
// rows or vectors must be unrolled, or the accumulators spill.
template <bool kPairs, int kRows, int kVectors, class Finish>
HWY_INLINE void multiply_registers(const Strip& strip, const Word* panel, const float* earlier,
                                   Prefetcher& ahead, const Finish& finish) {
  const Index word_stride = strip.word_stride, panel_step = strip.panel_step;
  const Word* rows[kRows];
  Vector sums[kRows][kVectors];
  HWY_UNROLL(6)
  for (int r = 0; r < kRows; ++r) {
    rows[r] = strip.rows[r];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(kFloats);
  }

  Index at = 0;
  const auto add_word = [&]() TURNOUT_INLINE_LAMBDA {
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
  const Word* const end = panel + strip.words * panel_step;
  if (strip.words % 2 != 0) add_word();
  while (panel != end && ahead.prefetch<kLinesPerTwoWords>()) {
    add_word();
    add_word();
  }
  while (panel != end) {
    add_word();
    add_word();
  }

  const Index sum_stride = strip.sum_stride;
  if (strip.accumulate) {
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r, earlier += sum_stride) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::Add(sums[r][v], hn::LoadU(kFloats, earlier + v * kLanes));
      }
    }
  }
  HWY_UNROLL(6)
  for (int r = 0; r < kRows; ++r) finish(sums[r]);
}

template <bool kPairs, int kRows, int kVectors>
HWY_NOINLINE void multiply_to_sums(const Strip& strip, const Word* panel, float* sums,
                                   Prefetcher& ahead) {
  const Index stride = strip.sum_stride;
  multiply_registers<kPairs, kRows, kVectors>(strip, panel, sums, ahead,
                                              [&](const Vector* row) TURNOUT_INLINE_LAMBDA {
                                                HWY_UNROLL(4)
                                                for (int v = 0; v < kVectors; ++v)
                                                  hn::StoreU(row[v], kFloats, sums + v * kLanes);
                                                sums += stride;
                                              });
}

// Selects the instantiation for a partial strip or panel.
template <bool kPairs, int kRows = kStripRows, int kVectors = kPanelVectors, class... Args>
HWY_INLINE void multiply_edge(Index rows, Index vectors, Args&&... args) {
  if constexpr (kRows > 1 && kVectors == kPanelVectors) {
    if (rows < kRows) return multiply_edge<kPairs, kRows - 1, kVectors>(rows, vectors, args...);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_edge<kPairs, kRows, kVectors - 1>(rows, vectors, args...);
    }
  }
  multiply_to_sums<kPairs, kRows, kVectors>(args...);
}

enum class Store : std::uint8_t { plain, non_temporal, accumulating };

// Multiplies a full strip and panel, and writes the output straight from the registers.
template <bool kPairs, class Element, Store kStore>
HWY_NOINLINE void multiply_to_output(const Strip& strip, const Word* panel, const float* sums,
                                     Prefetcher& ahead, void* start, Index stride) {
  constexpr int kPerStore = std::is_same_v<Element, float> ? 1 : 2;
  auto* out = static_cast<Element*>(start);
  multiply_registers<kPairs, kStripRows, kPanelVectors>(
      strip, panel, sums, ahead, [&](const Vector* row) TURNOUT_INLINE_LAMBDA {
        HWY_UNROLL(4)
        for (int v = 0; v < kPanelVectors; v += kPerStore) {
          const auto result = [&](int at) TURNOUT_INLINE_LAMBDA {
            if constexpr (kStore != Store::accumulating) return row[at];
            const Row earlier(out, kPerStore == 1 ? DType::f32 : DType::bf16);
            return hn::Add(row[at], WholeVector{at * kLanes}.load(earlier));
          };
          Vector bits = result(v);
          if constexpr (kPerStore == 2) {
            bits = hn::BitCast(kFloats, hn::OrderedDemote2To(hn::Repartition<Element, Floats>(),
                                                             bits, result(v + 1)));
          }
          if constexpr (kStore == Store::non_temporal) {
            hn::Stream(bits, kFloats, reinterpret_cast<float*>(out + v * kLanes));
          } else {
            const hn::Repartition<Element, Floats> elements;
            hn::StoreU(hn::BitCast(elements, bits), elements, out + v * kLanes);
          }
        }
        out += stride;
      });
}

template <bool kPairs, class Element>
HWY_INLINE auto output_multiplier(const Delivery& to) {
  if (to.accumulates) return multiply_to_output<kPairs, Element, Store::accumulating>;
  return to.is_non_temporal ? multiply_to_output<kPairs, Element, Store::non_temporal>
                            : multiply_to_output<kPairs, Element, Store::plain>;
}

// A strip stays in the first-level cache while the panels stream from the second. Delivering a
// panel at a time spreads the stores out, so that they drain during the next one's arithmetic.
template <bool kPairs>
void multiply(const PackedLeft& left, const PackedRight& right, Index words, const Tile& sums,
              bool accumulate, Prefetcher& ahead, const Delivery* to) {
  Strip strip{{}, left.word_stride, right.word_stride, words, sums.stride, accumulate};
  for (Index row = 0; row < sums.rows; row += kStripRows) {
    const Index rows = std::min(kStripRows, sums.rows - row);
    for (Index r = 0; r < rows; ++r) strip.rows[r] = left.row(row, r);
    const Word* panel = right.data;
    Index column = 0;
    if (to != nullptr && rows == kStripRows) {
      const auto multiply_panel = to->start.is_bf16
                                      ? output_multiplier<kPairs, hwy::bfloat16_t>(*to)
                                      : output_multiplier<kPairs, float>(*to);
      const Row out = to->start + row * to->stride;
      for (; column + kPanelColumns <= sums.columns;
           column += kPanelColumns, panel += right.panel_stride) {
        multiply_panel(strip, panel, sums.row(row) + column, ahead, (out + column).data,
                       to->stride);
      }
    }
    for (; column < sums.columns; column += kPanelColumns, panel += right.panel_stride) {
      const Index columns = std::min(kPanelColumns, sums.columns - column);
      multiply_edge<kPairs>(rows, ceil_div(columns, kLanes), strip, panel, sums.row(row) + column,
                            ahead);
      for (Index r = row; to != nullptr && r < row + rows; ++r) {
        scale(sums.row(r) + column, 1, to->start + (r * to->stride + column), columns,
              to->accumulates);
      }
    }
  }
}
