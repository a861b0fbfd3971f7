// Copying operands into the micro-kernel's layouts. A format says how elements become words:
//   along   words from a line that runs along the depth
//   across  one word for each column, from the lines (two, for pairs) that hold its depth

using Quad = hn::FixedTag<float, 4>;
constexpr Quad kQuad;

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

// Lines are short and far apart, so the hardware does not see the next one coming.
template <class Format>
HWY_INLINE void prefetch_line(const Operand& source, Index i, Index lines, Index length) {
  if (i >= lines) return;
  const auto* line = line_of<Format>(source, i);
  for (Index at = 0; at < length; at += 64 / sizeof *line) __builtin_prefetch(line + at, 0, 2);
}

template <class Format>
HWY_INLINE Word word_along(const typename Format::Element* line, Index word, Index depth) {
  const Index at = word * Format::kDepthPerWord;
  return Format::word(line + at, at + 1 < depth ? line + at + 1 : nullptr);
}

// The lines that make one row of words, when lines run across the depth.
template <class Format>
struct WordRow {
  const typename Format::Element *line, *next = nullptr;

  HWY_INLINE WordRow(const Operand& source, Index word, Index depth, Index length) {
    constexpr Index kAhead = 8;
    const Index at = word * Format::kDepthPerWord;
    line = line_of<Format>(source, at);
    if (Format::kDepthPerWord == 2 && at + 1 < depth) next = line_of<Format>(source, at + 1);
    for (Index i = 0; i < Format::kDepthPerWord; ++i) {
      prefetch_line<Format>(source, at + kAhead + i, depth, length);
    }
  }
  template <class Tag>
  HWY_INLINE void copy(Tag tag, Index column, Word* target) const {
    hn::StoreU(Format::across(tag, line + column, next ? next + column : nullptr), tag, target);
  }
  HWY_INLINE Word word(Index column) const {
    return Format::word(line + column, next ? next + column : nullptr);
  }
};

// Layout [row][word].
template <class Format>
PackedLeft pack_rows(const Operand source, Index rows, Index depth, Word* HWY_RESTRICT buffer) {
  const Index words = ceil_div(depth, Format::kDepthPerWord);
  const Index stride = words / kMostLanes * kMostLanes + kMostLanes;
  for (Index row = 0; row < rows; ++row) {
    prefetch_line<Format>(source, row + 4, rows, depth);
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

// Layout [strip][word][kStripRows].
template <class Format>
PackedLeft pack_strips(const Operand source, Index rows, Index depth, Word* HWY_RESTRICT buffer) {
  const Index words = ceil_div(depth, Format::kDepthPerWord);
  const Index strip_stride = (words + 1) * kStripRows;
  for (Index word = 0; word < words; ++word) {
    const WordRow<Format> from(source, word, depth, rows);
    Word* target = buffer + word * kStripRows;
    Index row = 0;
    if constexpr (kLanes >= 8) {  // The two extra lanes land where the next word will.
      for (; row + 8 <= rows; row += kStripRows, target += strip_stride) {
        from.copy(hn::CappedTag<float, 8>(), row, target);
      }
    }
    for (; row + kStripRows <= rows; row += kStripRows, target += strip_stride) {
      from.copy(kQuad, row, target);
      from.copy(kQuad, row + 2, target + 2);
    }
    for (; row < rows; ++row) *target++ = from.word(row);
  }
  return {buffer, strip_stride, 1, kStripRows};
}

HWY_INLINE Index panel_stride(Index words) { return (words + 1) * kPanelColumns; }

HWY_INLINE Word* column_in_panels(Word* buffer, Index words, Index column) {
  const auto at = static_cast<std::size_t>(column);
  return buffer + at / kPanelColumns * panel_stride(words) + at % kPanelColumns;
}

template <class Format>
void pack_panels(const Operand source, Index columns, Index depth, Word* HWY_RESTRICT buffer) {
  const Index words = ceil_div(depth, Format::kDepthPerWord);
  for (Index word = 0; word < words; ++word) {
    const WordRow<Format> from(source, word, depth, columns);
    Word* row = buffer + word * kPanelColumns;
    Index column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
      from.copy(kFloats, column, column_in_panels(row, words, column));
    }
    for (; column % kLanes != 0 || column < columns; ++column) {
      *column_in_panels(row, words, column) = column < columns ? from.word(column) : 0;
    }
  }
}

// Sixteen bytes from each of four lines. bf16 is transposed as pairs even when it is to be widened,
// which halves the shuffles.
template <class Format>
HWY_INLINE void transpose_quad(const typename Format::Element* const* lines, Index at,
                               Word* HWY_RESTRICT target) {
  const hn::Repartition<std::uint8_t, Quad> bytes;
  const hn::Repartition<std::uint32_t, Quad> singles;
  const hn::Repartition<std::uint64_t, Quad> doubles;
  const auto load = [&](int i) HWY_ATTR {
    return hn::BitCast(singles,
                       hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(lines[i] + at)));
  };
  const auto store = [&](int i, hn::Vec<decltype(doubles)> row) HWY_ATTR {
    const auto words = hn::BitCast(singles, row);
    if constexpr (std::is_same_v<Format, FromBf16>) {
      const auto odd = hn::And(words, hn::Set(singles, 0xffff0000U));
      hn::Store(hn::BitCast(kQuad, hn::ShiftLeft<16>(words)), kQuad,
                target + kPanelColumns * 2 * i);
      hn::Store(hn::BitCast(kQuad, odd), kQuad, target + kPanelColumns * (2 * i + 1));
    } else {
      hn::Store(hn::BitCast(kQuad, words), kQuad, target + kPanelColumns * i);
    }
  };
  const auto low01 = hn::BitCast(doubles, hn::InterleaveLower(singles, load(0), load(1)));
  const auto low23 = hn::BitCast(doubles, hn::InterleaveLower(singles, load(2), load(3)));
  const auto high01 = hn::BitCast(doubles, hn::InterleaveUpper(singles, load(0), load(1)));
  const auto high23 = hn::BitCast(doubles, hn::InterleaveUpper(singles, load(2), load(3)));
  store(0, hn::InterleaveLower(doubles, low01, low23));
  store(1, hn::InterleaveUpper(doubles, low01, low23));
  store(2, hn::InterleaveLower(doubles, high01, high23));
  store(3, hn::InterleaveUpper(doubles, high01, high23));
}

// Works on 16 lines and a cache line of each, so that every cache line it touches, on either side,
// is finished before it can be evicted.
template <class Format>
void transpose_panels(const Operand source, Index columns, Index depth, Word* HWY_RESTRICT buffer) {
  using Element = Format::Element;
  constexpr Index kLines = 16;
  constexpr Index kQuadDepth = 16 / sizeof(Element);
  const Index words = ceil_div(depth, Format::kDepthPerWord);
  const Index quad_columns = columns / 4 * 4;
  const Index quad_depth = depth / kQuadDepth * kQuadDepth;

  for (Index first = 0; first < quad_columns; first += kLines) {
    const Index count = std::min(kLines, quad_columns - first);
    const Element* lines[2 * kLines];  // These, and the next to prefetch.
    for (Index i = 0; i < 2 * kLines; ++i) {
      lines[i] = line_of<Format>(source, std::min(first + i, columns - 1));
    }
    for (Index start = 0; start < quad_depth; start += 4 * kQuadDepth) {
      const Index stop = std::min(start + 4 * kQuadDepth, quad_depth);
      for (Index i = 0; i < count; i += 4) {
        for (Index j = 0; j < 4; ++j) __builtin_prefetch(lines[kLines + i + j] + start, 0, 2);
        Word* target = column_in_panels(buffer, words, first + i);
        for (Index at = start; at < stop; at += kQuadDepth) {
          transpose_quad<Format>(lines + i, at,
                                 target + at / Format::kDepthPerWord * kPanelColumns);
        }
      }
    }
  }

  const Index first_unfinished = quad_depth == depth ? quad_columns : 0;
  for (Index column = first_unfinished; column < round_up(columns, kLanes); ++column) {
    const Element* line = column < columns ? line_of<Format>(source, column) : nullptr;
    Word* target = column_in_panels(buffer, words, column);
    const Index done = column < quad_columns ? quad_depth / Format::kDepthPerWord : 0;
    for (Index word = done; word < words; ++word) {
      target[word * kPanelColumns] = line ? word_along<Format>(line, word, depth) : 0;
    }
  }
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
  return with_format<kPairs>(source, [&]<class Format>(Format) HWY_ATTR {
    return source.lines_run_along_depth ? pack_rows<Format>(source, rows, depth, buffer)
                                        : pack_strips<Format>(source, rows, depth, buffer);
  });
}

template <bool kPairs>
PackedRight pack_right(const Operand& source, Index columns, Index depth, Word* buffer) {
  return with_format<kPairs>(source, [&]<class Format>(Format) HWY_ATTR {
    const auto pack = source.lines_run_along_depth ? transpose_panels<Format> : pack_panels<Format>;
    pack(source, columns, depth, buffer);
    return PackedRight{buffer, panel_stride(ceil_div(depth, Format::kDepthPerWord))};
  });
}
