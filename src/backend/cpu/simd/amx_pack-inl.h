// Copying bf16 operands into the layouts of AMX's tiles. Words are padded with zeros to whole
// tiles.

using Halves = hn::Repartition<std::uint16_t, Floats>;

HWY_INLINE hn::Vec<Halves> load_halves(const Bf16* line, Index count) {
  return hn::LoadN(Halves(), &line->bits, count);
}

// Lines are copied even if they are words already: a stride of a power of two would put all of a
// tile's rows in one set of the cache.
HWY_INLINE void copy_lines(const Operand source, Index rows, Index depth, Word* HWY_RESTRICT buffer,
                           Index stride) {
  for (Index row = 0; row < rows; ++row) {
    const Bf16* line = line_of<AsPairs>(source, row);
    Word* target = buffer + row * stride;
    Index at = 0;
    for (; at + 2 * kLanes <= depth; at += 2 * kLanes, target += kLanes)
      hn::Store(AsPairs::along(kFloats, line + at), kFloats, target);
    if (at < depth)
      hn::Store(hn::BitCast(kFloats, load_halves(line + at, depth - at)), kFloats, target);
  }
}

// Transposes 32 lines at a time, which gives 16 words of every packed row.
HWY_INLINE void transpose_line_pairs(const Operand source, Index rows, Index depth,
                                     Word* HWY_RESTRICT buffer, Index stride) {
  static constexpr Bf16 kZeros[kSquareSide] = {};
  for (Index first = 0; first < depth; first += 2 * kLanes) {
    const Index count = std::min(2 * kLanes, depth - first);
    const Bf16* lines[2 * kLanes];
    for (Index i = 0; i < count; ++i) lines[i] = line_of<AsPairs>(source, first + i);
    for (Index row = 0; row < rows; row += kSquareSide) {
      const auto halves_of = [&](Index i) TURNOUT_INLINE_LAMBDA {
        return load_halves(i < count ? lines[i] + row : kZeros, rows - row);
      };
      // Interleaving stays within 128-bit blocks, so each pass has four of every eight rows.
      HWY_UNROLL(2)
      for (Index upper = 0; upper < 2; ++upper) {
        Vector square[kLanes];
        HWY_UNROLL(16)
        for (Index i = 0; i < kLanes; ++i) {
          const auto even = halves_of(2 * i), odd = halves_of(2 * i + 1);
          square[i] = hn::BitCast(kFloats, upper == 1 ? hn::InterleaveUpper(Halves(), even, odd)
                                                      : hn::InterleaveLower(Halves(), even, odd));
        }
        transpose_square(square);
        Word* target = buffer + (row + 4 * upper) * stride + first / 2;
        HWY_UNROLL(16)
        for (Index i = 0; i < kLanes; ++i)
          hn::Store(square[i], kFloats, target + (i / 4 * 8 + i % 4) * stride);
      }
    }
  }
}

// Packs as [row][word]. A row has an odd number of cache lines, to spread a strip over the cache's
// sets.
PackedLeft pack_left_tiles(const Operand& source, Index rows, Index depth, Word* buffer) {
  const Index words = ceil_div(depth, 2), stride = (ceil_div(words, kTileSide) | 1) * kTileSide;
  if (source.lines_run_along_depth) {
    copy_lines(source, rows, depth, buffer, stride);
  } else {
    transpose_line_pairs(source, rows, depth, buffer, stride);
  }
  return {buffer, kStripRows * stride, stride, 1, nullptr, words};
}

PackedRight pack_right_tiles(const Operand& source, Index columns, Index depth, Word* buffer) {
  const Index words = ceil_div(depth, 2), padded = round_up(words, kTileSide);
  const Panels<kSquareSide> panels{buffer, (padded + 1) * kSquareSide};
  fill_panels<AsPairs>(source, columns, depth, panels);
  for (Index column = 0; column < columns; column += kLanes) {
    for (Index word = words; word < padded; ++word)
      hn::Store(splat(0), kFloats, panels.column(column) + word * kSquareSide);
  }
  return {buffer, panels.stride, kSquareSide, words};
}
