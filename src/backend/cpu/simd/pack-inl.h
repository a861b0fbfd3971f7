// Copying operands into the micro-kernel's layouts. A format says how elements become words:
//   along   words from a line that runs along the depth
//   across  one word for each column, from the lines (two, for pairs) that hold its depth

struct FromFloats {
  using Element = float;
  static constexpr Index kDepthPerWord = 1;

  template <class Tag>
  static HWY_INLINE hn::Vec<Tag> along(Tag tag, const Element* line) {
    return hn::LoadU(tag, line);
  }
  template <class Tag>
  static HWY_INLINE hn::Vec<Tag> across(Tag tag, const Element* line, const Element* /*next*/) {
    return along(tag, line);
  }
  static HWY_INLINE Word word(const Element* element, const Element* /*next*/) { return *element; }
};

struct FromBf16 {
  using Element = Bf16;
  static constexpr Index kDepthPerWord = 1;

  template <class Tag>
  static HWY_INLINE hn::Vec<Tag> along(Tag tag, const Element* line) {
    return load_bf16(tag, line);
  }
  template <class Tag>
  static HWY_INLINE hn::Vec<Tag> across(Tag tag, const Element* line, const Element* /*next*/) {
    return along(tag, line);
  }
  static HWY_INLINE Word word(const Element* element, const Element* /*next*/) {
    return element->widen();
  }
};

// A null `next` is the zero that completes an odd depth.
struct AsPairs {
  using Element = Bf16;
  static constexpr Index kDepthPerWord = 2;

  template <class Tag>
  static HWY_INLINE hn::Vec<Tag> along(Tag tag, const Element* line) {
    return hn::BitCast(tag, hn::LoadU(hn::Repartition<std::uint16_t, Tag>(), &line->bits));
  }
  template <class Tag>
  static HWY_INLINE hn::Vec<Tag> across(Tag tag, const Element* line, const Element* next) {
    const hn::Rebind<std::uint16_t, Tag> halves;
    const auto low = hn::BitCast(
        tag, hn::PromoteTo(hn::RebindToUnsigned<Tag>(), hn::LoadU(halves, &line->bits)));
    return next == nullptr ? low : hn::Or(low, load_bf16(tag, next));
  }
  static HWY_INLINE Word word(const Element* element, const Element* next) {
    return std::bit_cast<Word>(element->bits | (next == nullptr ? 0U : next->bits * 0x10000U));
  }
};

template <class Format>
HWY_INLINE const typename Format::Element* line_of(const Operand& source, Index i) {
  const Index stored = source.line_picks != nullptr ? source.line_picks[i] : i;
  return static_cast<const typename Format::Element*>(source.start.data) +
         stored * source.line_stride;
}

template <class Format>
HWY_INLINE Word word_along(const typename Format::Element* line, Index word, Index depth) {
  const Index at = word * Format::kDepthPerWord;
  return Format::word(line + at, at + 1 < depth ? line + at + 1 : nullptr);
}

// Lines are short and far apart, which defeats the hardware prefetcher.
template <class Format>
HWY_INLINE void prefetch_later_lines(const Operand& source, Index at, Index columns, Index depth) {
  constexpr Index kAhead = 16;
  for (Index i = at + kAhead; i < std::min(at + kAhead + Format::kDepthPerWord, depth); ++i) {
    const auto* later = line_of<Format>(source, i);
    for (Index column = 0; column < columns; column += 64 / sizeof *later)
      __builtin_prefetch(later + column);
  }
}

// Makes one row of words from the lines that hold its depth. place(column) is where a column's word
// goes; a vector's worth from there is contiguous. The last vector is padded with zeros.
template <class Format, class Place>
HWY_INLINE void pack_word_row(const Operand& source, Index word, Index columns, Index depth,
                              const Place& place) {
  const Index at = word * Format::kDepthPerWord;
  const auto* line = line_of<Format>(source, at);
  const auto* next =
      Format::kDepthPerWord == 2 && at + 1 < depth ? line_of<Format>(source, at + 1) : nullptr;
  prefetch_later_lines<Format>(source, at, columns, depth);
  Index column = 0;
  if constexpr (Format::kDepthPerWord == 2) {
    const hn::Repartition<std::uint16_t, Floats> halves;
    for (; next != nullptr && column + 2 * kLanes <= columns; column += 2 * kLanes) {
      const auto low = hn::LoadU(halves, &line[column].bits),
                 high = hn::LoadU(halves, &next[column].bits);
      hn::Store(hn::BitCast(kFloats, hn::InterleaveWholeLower(halves, low, high)), kFloats,
                place(column));
      hn::Store(hn::BitCast(kFloats, hn::InterleaveWholeUpper(halves, low, high)), kFloats,
                place(column + kLanes));
    }
  }
  for (; column + kLanes <= columns; column += kLanes) {
    hn::Store(Format::across(kFloats, line + column, next ? next + column : nullptr), kFloats,
              place(column));
  }
  if (column == columns) return;
  Word* last = place(column);
  hn::Store(splat(0), kFloats, last);
  for (; column < columns; ++column)
    *last++ = Format::word(line + column, next ? next + column : nullptr);
}

// Packs as [row][word].
template <class Format>
PackedLeft pack_rows(const Operand source, Index rows, Index depth, Word* HWY_RESTRICT buffer) {
  const Index words = ceil_div(depth, Format::kDepthPerWord);
  const Index stride = words / kMostLanes * kMostLanes + kMostLanes;
  for (Index row = 0; row < rows; ++row) {
    const auto* line = line_of<Format>(source, row);
    Word* target = buffer + row * stride;
    Index word = 0;
    for (; (word + kLanes) * Format::kDepthPerWord <= depth; word += kLanes) {
      hn::Store(Format::along(kFloats, line + word * Format::kDepthPerWord), kFloats,
                target + word);
    }
    for (; word < words; ++word) target[word] = word_along<Format>(line, word, depth);
  }
  return {buffer, kStripRows * stride, stride, 1};
}

// Packs as [word][row]. Each word's rows take an odd number of cache lines, to spread a strip over
// the cache's sets.
template <class Format>
PackedLeft pack_columns(const Operand source, Index rows, Index depth, Word* HWY_RESTRICT buffer) {
  const Index stride = (ceil_div(rows, kMostLanes) | 1) * kMostLanes;
  for (Index word = 0; word < ceil_div(depth, Format::kDepthPerWord); ++word) {
    pack_word_row<Format>(source, word, rows, depth,
                          [&](Index row) HWY_ATTR { return buffer + word * stride + row; });
  }
  return {buffer, kStripRows, 1, stride};
}

// Packs as [strip][word][row], which takes the least of L1. It pays where a vector is little longer
// than a strip: the next word overwrites what a store puts past its own.
template <class Format>
PackedLeft pack_strips(const Operand source, Index rows, Index depth, Word* HWY_RESTRICT buffer) {
  const Index stride = (depth + 1) * kStripRows;
  for (Index word = 0; word < depth; ++word) {
    prefetch_later_lines<Format>(source, word, rows, depth);
    const auto* line = line_of<Format>(source, word);
    Word* strip = buffer + word * kStripRows;
    Index row = 0;
    for (; row + kLanes <= rows; row += kStripRows, strip += stride)
      hn::StoreU(Format::along(kFloats, line + row), kFloats, strip);
    for (; row < rows; row += kStripRows, strip += stride) {
      for (Index i = 0; i < std::min(kStripRows, rows - row); ++i)
        strip[i] = Format::word(line + row + i, nullptr);
    }
  }
  return {buffer, stride, 1, kStripRows};
}

// A packed right operand, laid out as [panel][word][column].
template <Index kColumns>
struct Panels {
  Word* data;
  Index stride;

  HWY_INLINE Word* column(Index number) const {
    const auto at = static_cast<std::size_t>(number);
    return data + at / kColumns * stride + at % kColumns;
  }
};

template <class Format, Index kColumns>
void pack_panels(const Operand source, Index columns, Index depth, const Panels<kColumns> panels) {
  const Index words = ceil_div(depth, Format::kDepthPerWord);
  for (Index word = 0; word < words; ++word) {
    const Panels<kColumns> row{panels.data + word * kColumns, panels.stride};
    pack_word_row<Format>(source, word, columns, depth,
                          [&](Index column) HWY_ATTR { return row.column(column); });
  }
}

// Transposes a square of words: within each 128-bit block first, and then the blocks.
HWY_INLINE void transpose_square(Vector (&square)[kLanes]) {
  const hn::Repartition<std::uint64_t, Floats> doubles;
  HWY_UNROLL(4)
  for (Index i = 0; i < kLanes; i += 4) {
    Vector* four = square + i;
    const auto low01 = hn::BitCast(doubles, hn::InterleaveLower(kFloats, four[0], four[1]));
    const auto low23 = hn::BitCast(doubles, hn::InterleaveLower(kFloats, four[2], four[3]));
    const auto high01 = hn::BitCast(doubles, hn::InterleaveUpper(kFloats, four[0], four[1]));
    const auto high23 = hn::BitCast(doubles, hn::InterleaveUpper(kFloats, four[2], four[3]));
    four[0] = hn::BitCast(kFloats, hn::InterleaveLower(doubles, low01, low23));
    four[1] = hn::BitCast(kFloats, hn::InterleaveUpper(doubles, low01, low23));
    four[2] = hn::BitCast(kFloats, hn::InterleaveLower(doubles, high01, high23));
    four[3] = hn::BitCast(kFloats, hn::InterleaveUpper(doubles, high01, high23));
  }
  HWY_UNROLL(8)
  for (Index i = 0; i < kLanes / 8 * 4; ++i) {
    Vector* pair = square + i / 4 * 8 + i % 4;
    const Vector even = hn::InterleaveEvenBlocks(kFloats, pair[0], pair[4]);
    pair[4] = hn::InterleaveOddBlocks(kFloats, pair[0], pair[4]);
    pair[0] = even;
  }
  HWY_UNROLL(8)
  for (Index i = 0; i < kLanes / 16 * 8; ++i) {
    Vector* pair = square + i;
    const Vector lower = hn::ConcatLowerLower(kFloats, pair[8], pair[0]);
    pair[8] = hn::ConcatUpperUpper(kFloats, pair[8], pair[0]);
    pair[0] = lower;
  }
}

// Transposes one vector from each of kLanes lines. bf16 is transposed as pairs even when it is to
// be widened, which halves the shuffles.
template <class Format, Index kColumns>
HWY_INLINE void transpose_lines(const typename Format::Element* const* lines, Index at,
                                Word* HWY_RESTRICT target) {
  const hn::Repartition<std::uint8_t, Floats> bytes;
  const hn::RebindToUnsigned<Floats> bits;
  Vector square[kLanes];
  HWY_UNROLL(16)
  for (Index i = 0; i < kLanes; ++i) {
    square[i] = hn::BitCast(kFloats,
                            hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(lines[i] + at)));
  }
  transpose_square(square);
  HWY_UNROLL(16)
  for (Index i = 0; i < kLanes; ++i) {
    if constexpr (std::is_same_v<Format, FromBf16>) {
      const auto pairs = hn::BitCast(bits, square[i]);
      const auto odd = hn::And(pairs, hn::Set(bits, 0xffff0000U));
      hn::Store(hn::BitCast(kFloats, hn::ShiftLeft<16>(pairs)), kFloats, target + kColumns * 2 * i);
      hn::Store(hn::BitCast(kFloats, odd), kFloats, target + kColumns * (2 * i + 1));
    } else {
      hn::Store(square[i], kFloats, target + kColumns * i);
    }
  }
}

template <class Format, Index kColumns>
void transpose_panels(const Operand source, Index columns, Index depth,
                      const Panels<kColumns> panels) {
  using Element = Format::Element;
  constexpr Index kStep = kLanes * sizeof(Word) / sizeof(Element);
  const Index words = ceil_div(depth, Format::kDepthPerWord);
  const Index whole = depth / kStep * kStep;
  for (Index first = 0; first < columns; first += kLanes) {
    const Index count = std::min(kLanes, columns - first);
    Word* target = panels.column(first);
    const Element* lines[kLanes];  // Lanes past the last column repeat it.
    for (Index i = 0; i < kLanes; ++i)
      lines[i] = line_of<Format>(source, first + std::min(i, count - 1));
    for (Index at = 0; at < whole; at += kStep) {
      transpose_lines<Format, kColumns>(lines, at, target + at / Format::kDepthPerWord * kColumns);
    }
    if (whole == depth) continue;
    // The ends of the lines go through a copy, so that nothing past them is read.
    Element ends[kLanes][kStep] = {};
    HWY_ALIGN Word rows[kStep / Format::kDepthPerWord][kColumns];
    for (Index i = 0; i < kLanes; ++i) {
      std::copy(lines[i] + whole, lines[i] + depth, ends[i]);
      lines[i] = ends[i];
    }
    transpose_lines<Format, kColumns>(lines, 0, rows[0]);
    for (Index done = whole / Format::kDepthPerWord, word = done; word < words; ++word) {
      hn::Store(hn::Load(kFloats, rows[word - done]), kFloats, target + word * kColumns);
    }
  }
}

template <class Format, Index kColumns>
HWY_INLINE void fill_panels(const Operand& source, Index columns, Index depth,
                            Panels<kColumns> panels) {
  if (source.lines_run_along_depth) return transpose_panels<Format>(source, columns, depth, panels);
  pack_panels<Format>(source, columns, depth, panels);
}

template <bool kPairs, class Body>
HWY_INLINE auto with_format(const Operand& source, const Body& body) {
  if constexpr (kPairs) {
    return body(AsPairs{});
  } else {
    return source.start.is_bf16 ? body(FromBf16{}) : body(FromFloats{});
  }
}

template <bool kPairs>
PackedLeft pack_left(const Operand& source, Index rows, Index depth, Word* buffer) {
  constexpr Index kUnit = kPairs ? 2 : 1;
  if (source.lines_run_along_depth && source.start.is_bf16 == kPairs && depth % kUnit == 0 &&
      source.line_stride % kUnit == 0 &&
      std::bit_cast<std::uintptr_t>(source.start.data) % sizeof(Word) == 0) {
    const Index stride = source.line_stride / kUnit;
    return {static_cast<const Word*>(source.start.data), kStripRows * stride, stride, 1,
            source.line_picks};
  }
  return with_format<kPairs>(source, [&]<class Format>(Format) HWY_ATTR {
    if (source.lines_run_along_depth) return pack_rows<Format>(source, rows, depth, buffer);
    if constexpr (kLanes == 8 && !kPairs) {
      return pack_strips<Format>(source, rows, depth, buffer);
    } else {
      return pack_columns<Format>(source, rows, depth, buffer);
    }
  });
}

template <bool kPairs>
PackedRight pack_right(const Operand& source, Index columns, Index depth, Word* buffer) {
  return with_format<kPairs>(source, [&]<class Format>(Format) HWY_ATTR {
    const Index stride = (ceil_div(depth, Format::kDepthPerWord) + 1) * kPanelColumns;
    fill_panels<Format>(source, columns, depth, Panels<kPanelColumns>{buffer, stride});
    return PackedRight{buffer, stride, kPanelColumns};
  });
}
