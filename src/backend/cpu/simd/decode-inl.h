// The micro-kernels for decoding, which read both operands in place.

// A lane of an accumulator sums every so-manyth product along the depth, and the lanes are added at
// the end. With 32 registers: 16 sums, 4 vectors of weights, 1 of input. With 16: 8, 4 and 1.
constexpr int kDotRows = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
// How far ahead weights are prefetched, which covers memory's latency at one core's bandwidth.
constexpr Index kDotPrefetchBytes = 12 << 10;

template <class Tag>
HWY_INLINE hn::Vec<hn::Full128<float>> sum_of_blocks(Tag tag, hn::Vec<Tag> blocks) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return blocks;
  } else {
    const hn::Half<Tag> half;
    (void)tag;
    return sum_of_blocks(half, hn::Add(hn::LowerHalf(half, blocks), hn::UpperHalf(half, blocks)));
  }
}

// The sums of the lanes of four vectors, by a transposition.
HWY_INLINE auto four_sums(const Vector (&lanes)[kDotColumns]) {
  const hn::Repartition<std::uint64_t, Floats> twos;
  const auto merged = [](Vector a, Vector b) TURNOUT_INLINE_LAMBDA {
    return hn::Add(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b));
  };
  const auto low = hn::BitCast(twos, merged(lanes[0], lanes[1]));
  const auto high = hn::BitCast(twos, merged(lanes[2], lanes[3]));
  return sum_of_blocks(kFloats,
                       hn::Add(hn::BitCast(kFloats, hn::InterleaveLower(twos, low, high)),
                               hn::BitCast(kFloats, hn::InterleaveUpper(twos, low, high))));
}

// Loads `count` bf16 as words, two to a lane.
HWY_INLINE Vector load_pairs(const void* line, Index at, Index count) {
  const hn::Repartition<std::uint16_t, Floats> halves;
  const auto* first = static_cast<const std::uint16_t*>(line) + at;
  return hn::BitCast(
      kFloats, count == 2 * kLanes ? hn::LoadU(halves, first) : hn::LoadN(halves, first, count));
}

HWY_INLINE Vector add_pair_products(Vector left, Vector right, Vector sum) {
  if constexpr (HWY_NATIVE_DOT_BF16) return multiply_add<true>(left, right, sum);
  const hn::Repartition<hwy::bfloat16_t, Floats> halves;
  const auto a = hn::BitCast(halves, left), b = hn::BitCast(halves, right);
  sum = hn::MulAdd(hn::PromoteEvenTo(kFloats, a), hn::PromoteEvenTo(kFloats, b), sum);
  return hn::MulAdd(hn::PromoteOddTo(kFloats, a), hn::PromoteOddTo(kFloats, b), sum);
}

struct DotColumns {
  void* lines[kDotColumns];
  // Each of these is prefetched, moving on by `pace` bytes for each element of the lines.
  std::uintptr_t ahead[kDotColumns];
  Index pace;
  bool is_bf16, accumulate;
  Index depth;
};

template <bool kPairs, int kRows>
HWY_NOINLINE void multiply_dots(const Operand& left, Index first_row, const DotColumns& right,
                                float* out, Index out_stride) {
  constexpr Index kStep = kPairs ? 2 * kLanes : kLanes;
  const DType left_type = left.start.is_bf16 ? DType::bf16 : DType::f32;
  const DType right_type = right.is_bf16 ? DType::bf16 : DType::f32;
  void* rows[kRows];
  Vector sums[kRows][kDotColumns];
  HWY_UNROLL(4)
  for (int r = 0; r < kRows; ++r) {
    rows[r] = left.line(first_row + r).data;
    HWY_UNROLL(4)
    for (int c = 0; c < kDotColumns; ++c) sums[r][c] = hn::Zero(kFloats);
  }
  const auto add_step = [&](Index at, Index count) TURNOUT_INLINE_LAMBDA {
    const auto load = [&](void* line, DType type) TURNOUT_INLINE_LAMBDA {
      if constexpr (kPairs) return load_pairs(line, at, count);
      return count == kLanes ? WholeVector{at}.load({line, type})
                             : PartialVector{at, count}.load({line, type});
    };
    Vector columns[kDotColumns];
    HWY_UNROLL(4)
    for (int c = 0; c < kDotColumns; ++c) {
      columns[c] = load(right.lines[c], right_type);
      __builtin_prefetch(std::bit_cast<const void*>(right.ahead[c] + at * right.pace));
    }
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      const Vector row = load(rows[r], left_type);
      HWY_UNROLL(4)
      for (int c = 0; c < kDotColumns; ++c) {
        sums[r][c] = kPairs ? add_pair_products(row, columns[c], sums[r][c])
                            : hn::MulAdd(row, columns[c], sums[r][c]);
      }
    }
  };
  const Index whole = right.depth / kStep * kStep;
  for (Index at = 0; at < whole; at += kStep) add_step(at, kStep);
  if (whole < right.depth) add_step(whole, right.depth - whole);

  const hn::Full128<float> four;
  HWY_UNROLL(4)
  for (int r = 0; r < kRows; ++r, out += out_stride) {
    const auto totals = four_sums(sums[r]);
    hn::StoreU(right.accumulate ? hn::Add(totals, hn::LoadU(four, out)) : totals, four, out);
  }
}

// The same sums for one row, a line at a time. Memory serves plain sequential reads the fastest,
// and with the bf16 instruction one chain of additions keeps up with them.
HWY_INLINE void multiply_in_order(const void* row, const Operand& right, Index depth,
                                  const Tile& sums, bool accumulate) {
  constexpr Index kStep = 2 * kLanes, kLead = 8 << 10;
  const hn::Full128<float> four;
  const Index whole = depth / kStep * kStep;
  for (Index column = 0; column < sums.columns; column += kDotColumns) {
    Vector lanes[kDotColumns];
    HWY_UNROLL(4)
    for (int c = 0; c < kDotColumns; ++c) {
      const void* line = right.line(std::min(column + c, sums.columns - 1)).data;
      Vector sum = hn::Zero(kFloats);
      for (Index at = 0; at < whole; at += kStep) {
        __builtin_prefetch(
            std::bit_cast<const void*>(std::bit_cast<std::uintptr_t>(line) + 2 * at + kLead));
        sum = add_pair_products(load_pairs(row, at, kStep), load_pairs(line, at, kStep), sum);
      }
      if (whole < depth) {
        sum = add_pair_products(load_pairs(row, whole, depth - whole),
                                load_pairs(line, whole, depth - whole), sum);
      }
      lanes[c] = sum;
    }
    const auto totals = four_sums(lanes);
    float* out = sums.data + column;
    hn::StoreU(accumulate ? hn::Add(totals, hn::LoadU(four, out)) : totals, four, out);
  }
}

// Operands that are not both bf16 are rare or small, so they go a row at a time.
template <int kRows = kDotRows>
HWY_INLINE auto dots_for(bool are_pairs, Index rows) {
  if constexpr (kRows == 1) {
    return are_pairs ? multiply_dots<true, 1> : multiply_dots<false, 1>;
  } else {
    return rows < kRows ? dots_for<kRows - 1>(are_pairs, rows) : multiply_dots<true, kRows>;
  }
}

// In bytes. It reaches past the lines that are being read, and lands at the start of a later one if
// they lie apart.
HWY_INLINE Index prefetch_lead(Index line_bytes, Index stride_bytes) {
  constexpr Index kLeast = kDotPrefetchBytes / 3;
  if (line_bytes == stride_bytes)
    return std::max(kDotPrefetchBytes, kDotColumns * line_bytes + kLeast);
  return round_up(ceil_div(kLeast, line_bytes + 1), kDotColumns) * stride_bytes;
}

// Four lines of `right` stay in the first-level cache while the strips of `left` pass. The strips
// share the prefetching, so that memory is busy during all of them. Lines that lie end to end are
// prefetched as one stream, in order of address, which memory serves a tenth faster than four.
void multiply_lines(const Operand& left, const Operand& right, Index depth, const Tile& sums,
                    bool accumulate) {
  const bool are_pairs = left.start.is_bf16 && right.start.is_bf16;
  const Index strip = are_pairs ? kDotRows : 1, element = right.start.is_bf16 ? 2 : 4;
  const Index sharers = std::min<Index>(ceil_div(sums.rows, strip), kDotColumns);
  const bool is_one_stream = right.line_stride == depth;
  if (HWY_NATIVE_DOT_BF16 && are_pairs && is_one_stream && sums.rows == 1)
    return multiply_in_order(left.line(0).data, right, depth, sums, accumulate);
  const Index step_bytes = (are_pairs ? 2 : 1) * kLanes * element;
  const Index lead = prefetch_lead(depth * element, right.line_stride * element);
  DotColumns columns{
      {},         {},   is_one_stream ? kDotColumns * element : element, right.start.is_bf16,
      accumulate, depth};
  for (Index column = 0; column < sums.columns; column += kDotColumns) {
    for (int c = 0; c < kDotColumns; ++c)
      columns.lines[c] = right.line(std::min(column + c, sums.columns - 1)).data;
    for (Index row = 0, number = 0; row < sums.rows; row += strip, ++number) {
      for (Index c = 0, sharer = 0; c < kDotColumns; ++c) {
        columns.ahead[c] = std::bit_cast<std::uintptr_t>(columns.lines[is_one_stream ? 0 : c]) +
                           (is_one_stream ? c * step_bytes : 0) + (sharer == number ? lead : 0);
        if (++sharer == sharers) sharer = 0;
      }
      dots_for(are_pairs, std::min(strip, sums.rows - row))(left, row, columns,
                                                            sums.row(row) + column, sums.stride);
    }
  }
}

// Where a vector of pairs is one run of codes, a row's products can take it from the registers.
constexpr bool kMultipliesCodes = HWY_NATIVE_DOT_BF16 && 2 * kLanes == kQuantRun;

// The scale of each run in one row of the block.
template <DType kType>
HWY_INLINE void widen_scales(const QuantizedBlock& block, Index row, float* __restrict out) {
  const Index runs = block.columns / kQuantRun, first_run = block.first_column / kQuantRun;
  const Index runs_in_block = block.format.block_columns / kQuantRun;
  const Index first = row / block.format.block_rows * block.scale_stride;
  const void* const scales = block.scales;
  if (runs_in_block == 1) {
    for (Index i = 0; i < runs; ++i) out[i] = scale_at(scales, kType, first + first_run + i);
    return;
  }
  for (Index i = 0, scale = first_run / runs_in_block; i < runs; ++scale) {
    const Index end = std::min(runs, (scale + 1) * runs_in_block - first_run);
    std::fill(out + i, out + end, scale_at(scales, kType, first + scale));
    i = end;
  }
}

template <class Decoder>
HWY_NOINLINE void multiply_decoded(const void* left, const QuantizedBlock& block,
                                   const Decoder decode, float* sums, bool accumulate) {
  const Index runs = block.columns / kQuantRun;
  const Index lead = round_up(8 << 10, kDotColumns * block.code_stride);
  for (Index done = 0; done < block.rows; done += kDotColumns) {
    float scales[kDotColumns][kMostCodeDepth / kQuantRun];
    const std::uint8_t* codes[kDotColumns];
    Vector lanes[kDotColumns];
    HWY_UNROLL(4)
    for (int c = 0; c < kDotColumns; ++c) lanes[c] = hn::Zero(kFloats);
    for (int c = 0; c < kDotColumns; ++c) {
      const Index row = block.first_row + std::min(done + c, block.rows - 1);
      codes[c] = block.codes + row * block.code_stride + block.format.row_bytes(block.first_column);
      block.format.scale == DType::u8     ? widen_scales<DType::u8>(block, row, scales[c])
      : block.format.scale == DType::bf16 ? widen_scales<DType::bf16>(block, row, scales[c])
                                          : widen_scales<DType::f32>(block, row, scales[c]);
    }
    for (Index run = 0; run < runs; ++run) {
      const Vector row = load_pairs(left, run * kQuantRun, 2 * kLanes);
      HWY_UNROLL(4)
      for (int c = 0; c < kDotColumns; ++c) {
        const std::uint8_t* own = codes[c] + run * Decoder::kRunBytes;
        __builtin_prefetch(std::bit_cast<const void*>(std::bit_cast<std::uintptr_t>(own) + lead));
        hwy::bfloat16_t values[kQuantRun];
        decode(own, scales[c][run], values);
        lanes[c] = add_pair_products(row, load_pairs(values, 0, 2 * kLanes), lanes[c]);
      }
    }
    float totals[kDotColumns];
    hn::StoreU(four_sums(lanes), hn::Full128<float>(), totals);
    for (Index c = 0; c < std::min<Index>(kDotColumns, block.rows - done); ++c)
      sums[done + c] = accumulate ? totals[c] + sums[done + c] : totals[c];
  }
}

void multiply_codes(const void* left, const QuantizedBlock& block, float* sums, bool accumulate) {
  with_decoder(block.format.code, [&](const auto& decoder) HWY_ATTR {
    if constexpr (kMultipliesCodes) multiply_decoded(left, block, decoder, sums, accumulate);
  });
}

// Adds to kVectors vectors of each of kRows rows, which are held in registers.
template <int kRows, int kVectors, class Lanes>
HWY_INLINE void mix_registers(const Tile& weights, const Operand& lines, const Tile& sums,
                              Index first_row, const Lanes& lanes) {
  constexpr Index kLinesAhead = 8;
  const Index lead = kLinesAhead * lines.line_stride * (lines.start.is_bf16 ? 2 : 4);
  Vector held[kRows][kVectors];
  HWY_UNROLL(2)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v)
      held[r][v] = lanes.load(sums.row(first_row + r) + v * kLanes);
  }
  for (Index i = 0; i < weights.columns; ++i) {
    const Row line = lines.start + i * lines.line_stride;
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      const Row part = line + v * kLanes;
      __builtin_prefetch(std::bit_cast<const void*>(
          std::bit_cast<std::uintptr_t>((part + lanes.first).data) + lead));
      const Vector values = lanes.load(part);
      HWY_UNROLL(2)
      for (int r = 0; r < kRows; ++r)
        held[r][v] = hn::MulAdd(splat(weights.row(first_row + r)[i]), values, held[r][v]);
    }
  }
  HWY_UNROLL(2)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v)
      lanes.store(sums.row(first_row + r) + v * kLanes, held[r][v]);
  }
}

void mix_lines(const Tile& weights, const Operand& lines, const Tile& sums) {
  Index first = 0;
  for (; first + 4 * kLanes <= sums.columns; first += 4 * kLanes) {
    Index row = 0;
    for (; row + 2 <= sums.rows; row += 2)
      mix_registers<2, 4>(weights, lines, sums, row, WholeVector{first});
    if (row < sums.rows) mix_registers<1, 4>(weights, lines, sums, row, WholeVector{first});
  }
  for (; first < sums.columns; first += kLanes) {
    const PartialVector lanes{first, std::min(kLanes, sums.columns - first)};
    for (Index row = 0; row < sums.rows; ++row)
      mix_registers<1, 1>(weights, lines, sums, row, lanes);
  }
}
