// Dequantising weights, a run of 32 columns at a time. A decoder is called with a run's codes, its
// scale, and where its values go.

template <class Element>
HWY_INLINE void store_two(Vector first, Vector second, Element* out) {
  if constexpr (std::is_same_v<Element, float>) {
    hn::StoreU(first, kFloats, out);
    hn::StoreU(second, kFloats, out + kLanes);
  } else {
    const hn::Repartition<Element, Floats> halves;
    hn::StoreU(hn::OrderedDemote2To(halves, first, second), halves, out);
  }
}

HWY_INLINE Vector load_int8(const void* bytes) {
  const auto narrow =
      hn::LoadU(hn::Rebind<std::int8_t, Floats>(), static_cast<const std::int8_t*>(bytes));
  return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<Floats>(), narrow));
}

struct Int8Decoder {
  static constexpr Index kRunBytes = kQuantRun;

  template <class Element>
  HWY_INLINE void operator()(const void* codes, float scale, Element* out) const {
    const auto* bytes = static_cast<const std::int8_t*>(codes);
    for (Index at = 0; at < kQuantRun; at += 2 * kLanes) {
      store_two(hn::Mul(load_int8(bytes + at), splat(scale)),
                hn::Mul(load_int8(bytes + at + kLanes), splat(scale)), out + at);
    }
  }
};

// An E4M3 code's bits, put in an f16's fields, are its value divided by 256. That holds for
// subnormals too, which the processor widens from f16 at full speed.
struct E4m3Decoder {
  static constexpr Index kRunBytes = kQuantRun;

  static HWY_INLINE Vector load(const std::uint8_t* codes) {
    const hn::Rebind<std::int16_t, Floats> shorts;
    const auto bytes =
        hn::LoadU(hn::Rebind<std::int8_t, Floats>(), reinterpret_cast<const std::int8_t*>(codes));
    const auto bits =
        hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(shorts, bytes)));
    return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
  }

  template <class Element>
  HWY_INLINE void operator()(const std::uint8_t* codes, float scale, Element* out) const {
    const Vector factor = splat(256 * scale);
    for (Index at = 0; at < kQuantRun; at += 2 * kLanes) {
      store_two(hn::Mul(load(codes + at), factor), hn::Mul(load(codes + at + kLanes), factor),
                out + at);
    }
  }
};

#if HWY_TARGET <= HWY_AVX3 && HWY_ARCH_X86

// All 16 levels fit one vector, so they are scaled and rounded once, and one permutation then looks
// up the run.
struct NibbleDecoder {
  static constexpr Index kRunBytes = kQuantRun / 2;

  explicit NibbleDecoder(const NibbleLevels& table)
      : values(hn::Mul(load_int8(table.levels.data()), splat(table.unit))) {}

  template <class Element>
  HWY_INLINE void operator()(const std::uint8_t* codes, float scale, Element* out) const {
    const hn::RebindToUnsigned<Floats> words;
    const auto pairs = hn::PromoteTo(words, hn::LoadU(hn::Full128<std::uint8_t>(), codes));
    const Vector scaled = hn::Mul(values, splat(scale));
    if constexpr (std::is_same_v<Element, float>) {
      const auto look_up = [&](auto indices) TURNOUT_INLINE_LAMBDA {
        return hn::TableLookupLanes(scaled, hn::IndicesFromVec(kFloats, indices));
      };
      const Vector even = look_up(hn::And(pairs, hn::Set(words, 15)));
      const Vector odd = look_up(hn::ShiftRight<4>(pairs));
      store_two(hn::InterleaveWholeLower(kFloats, even, odd),
                hn::InterleaveWholeUpper(kFloats, even, odd), out);
    } else {
      const hn::Repartition<std::uint16_t, Floats> halves;
      const auto table = hn::BitCast(
          halves, hn::OrderedDemote2To(hn::Repartition<Element, Floats>(), scaled, scaled));
      const auto indices =
          hn::And(hn::Or(pairs, hn::ShiftLeft<12>(pairs)), hn::Set(words, 0x000f000f));
      hn::StoreU(
          hn::TableLookupLanes(table, hn::IndicesFromVec(halves, hn::BitCast(halves, indices))),
          halves, reinterpret_cast<std::uint16_t*>(out));
    }
  }

  Vector values;
};

#else

struct NibbleDecoder {
  static constexpr Index kRunBytes = kQuantRun / 2;
  using Bytes = hn::Full128<std::uint8_t>;

  explicit NibbleDecoder(const NibbleLevels& table)
      : levels(hn::LoadU(Bytes(), reinterpret_cast<const std::uint8_t*>(table.levels.data()))),
        unit(table.unit) {}

  template <class Element>
  HWY_INLINE void operator()(const std::uint8_t* codes, float scale, Element* out) const {
    const auto pairs = hn::LoadU(Bytes(), codes);
    const auto even = hn::TableLookupBytes(levels, hn::And(pairs, hn::Set(Bytes(), 15)));
    const auto odd = hn::TableLookupBytes(levels, hn::ShiftRight<4>(pairs));
    HWY_ALIGN std::uint8_t looked_up[kQuantRun];
    hn::Store(hn::InterleaveLower(Bytes(), even, odd), Bytes(), looked_up);
    hn::Store(hn::InterleaveUpper(Bytes(), even, odd), Bytes(), looked_up + kRunBytes);
    Int8Decoder()(looked_up, scale * unit, out);
  }

  hn::Vec<Bytes> levels;
  float unit;
};

#endif

template <class Element, DType kScaleType, class Decoder>
HWY_NOINLINE void dequantize_rows(const QuantizedBlock& block, const Decoder decode, Element* out,
                                  Index out_stride) {
  const QuantFormat& format = block.format;
  const void* const scales = block.scales;
  const Index first_run = block.first_column / kQuantRun, whole_runs = block.columns / kQuantRun;
  const Index runs_in_block = format.block_columns / kQuantRun;
  const Index first_scale = first_run / runs_in_block;
  const Index first_left = runs_in_block - first_run % runs_in_block;
  const Index end_bytes = format.row_bytes(block.columns % kQuantRun);
  // The same columns of a later row, about a page on. While decoding, nothing else fetches them.
  const Index lead = round_up(4096, block.code_stride);
  Index scale_row = block.first_row / format.block_rows;
  Index rows_left = format.block_rows - block.first_row % format.block_rows;
  for (Index row = 0; row < block.rows; ++row, out += out_stride) {
    const std::uint8_t* codes =
        block.codes + (block.first_row + row) * block.code_stride + first_run * Decoder::kRunBytes;
    Index scale = scale_row * block.scale_stride + first_scale, left = first_left;
    for (Index run = 0; run < whole_runs; ++run, codes += Decoder::kRunBytes) {
      __builtin_prefetch(std::bit_cast<const void*>(std::bit_cast<std::uintptr_t>(codes) + lead));
      decode(codes, scale_at(scales, kScaleType, scale), out + run * kQuantRun);
      if (--left > 0) continue;
      ++scale;
      left = runs_in_block;
    }
    if (end_bytes > 0) {  // The row's end goes through a copy, so that nothing past it is read.
      std::uint8_t end[Decoder::kRunBytes] = {};
      std::copy_n(codes, end_bytes, end);
      decode(end, scale_at(scales, kScaleType, scale), out + whole_runs * kQuantRun);
    }
    if (--rows_left > 0) continue;
    ++scale_row;
    rows_left = format.block_rows;
  }
}

template <class Element, class Decoder>
HWY_INLINE void dequantize_with(const QuantizedBlock& block, const Decoder& decoder,
                                const Operand& out) {
  const auto rows = block.format.scale == DType::u8 ? dequantize_rows<Element, DType::u8, Decoder>
                    : block.format.scale == DType::bf16
                        ? dequantize_rows<Element, DType::bf16, Decoder>
                        : dequantize_rows<Element, DType::f32, Decoder>;
  rows(block, decoder, static_cast<Element*>(out.start.data), out.line_stride);
}

template <class Use>
HWY_INLINE void with_decoder(CodeType code, const Use& use) {
  switch (code) {
    case CodeType::e2m1:
    case CodeType::int4:
    case CodeType::lloyd4:
      return use(NibbleDecoder(nibble_levels(code)));
    case CodeType::int8:
      return use(Int8Decoder());
    case CodeType::e4m3:
      return use(E4m3Decoder());
  }
}

void dequantize(const QuantizedBlock& block, const Operand& out) {
  with_decoder(block.format.code, [&](const auto& decoder) HWY_ATTR {
    out.start.is_bf16 ? dequantize_with<hwy::bfloat16_t>(block, decoder, out)
                      : dequantize_with<float>(block, decoder, out);
  });
}
