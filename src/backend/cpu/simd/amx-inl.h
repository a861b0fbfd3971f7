// The micro-kernel for Intel's AMX. A tile is 16 rows of 16 words. Tiles 0 to 3 hold a square of
// sums, 4 and 5 a strip of the left operand, and 6 and 7 a panel of the right.
// Its table is AVX-512's, with this in place of the bf16 MicroKernel. Strips and panels are 32
// wide.

constexpr Index kTileSide = 16, kSquareSide = 2 * kTileSide;
static_assert(kLanes == kTileSide);

// These are assembly, because GCC's intrinsics do not tell the compiler that they touch memory.
template <int kTile>
HWY_INLINE void load_tile(const Word* start, Index stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(start), "r"(stride), "i"(kTile) : "memory");
}
// Loads with a non-temporal hint, so that data read once does not evict the strip from L1.
template <int kTile>
HWY_INLINE void load_tile_once(const Word* start, Index stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(start), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
HWY_INLINE void store_tile(float* start, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(start), "r"(stride), "i"(kTile) : "memory");
}
template <int kSums>
HWY_INLINE void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(4 + kSums / 2),
               "i"(6 + kSums % 2));
}

// Configures the tiles on every call, because PyTorch's oneDNN sets other shapes on the same
// threads. Reading the configuration costs a tenth of setting it.
HWY_INLINE void shape_tiles() {
  struct alignas(64) Shapes {
    std::uint8_t palette, unused[15];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  static constexpr Shapes kWanted{
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  Shapes found;
  asm volatile("sttilecfg %0" : "=m"(found));
  if (std::memcmp(&found, &kWanted, sizeof found) != 0) asm volatile("ldtilecfg %0" ::"m"(kWanted));
}

// Two tiles of an operand, or a square of sums.
struct Tiles {
  const Word* data;
  Index stride;
};

// The part of the output, at most 32 × 32, that the accumulator tiles hold. Tiles that it does not
// reach are left alone.
struct Square {
  Index rows, columns;

  HWY_INLINE bool is_tall() const { return rows > kTileSide; }
  HWY_INLINE bool is_wide() const { return columns > kTileSide; }

  static HWY_INLINE void clear() {
    asm volatile("tilezero %tmm0\ntilezero %tmm1\ntilezero %tmm2\ntilezero %tmm3");
  }
  HWY_INLINE void load(const float* sums, Index stride) const {
    load_tile_once<0>(sums, stride);
    if (is_wide()) load_tile_once<1>(sums + kTileSide, stride);
    if (is_tall()) load_tile_once<2>(sums + kTileSide * stride, stride);
    if (is_tall() && is_wide()) load_tile_once<3>(sums + kTileSide * stride + kTileSide, stride);
  }
  HWY_INLINE void store(float* sums, Index stride) const {
    store_tile<0>(sums, stride);
    if (is_wide()) store_tile<1>(sums + kTileSide, stride);
    if (is_tall()) store_tile<2>(sums + kTileSide * stride, stride);
    if (is_tall() && is_wide()) store_tile<3>(sums + kTileSide * stride + kTileSide, stride);
  }
  HWY_INLINE void add(Tiles left, Tiles right) const {
    load_tile<4>(left.data, left.stride);
    load_tile_once<6>(right.data, right.stride);
    add_tile_product<0>();
    if (is_wide()) {
      load_tile_once<7>(right.data + kTileSide, right.stride);
      add_tile_product<1>();
    }
    if (!is_tall()) return;
    load_tile<5>(left.data + kTileSide * left.stride, left.stride);
    add_tile_product<2>();
    if (is_wide()) add_tile_product<3>();
  }
};

// Copies `rows` of `width` words into a square, and makes the rest of the tiles that they reach 0.
HWY_INLINE Tiles padded_copy(Tiles source, Index rows, Index width, Word* square) {
  for (Index row = 0; row < round_up(rows, kTileSide); ++row) {
    for (Index at = 0; at < width; at += kLanes) {
      const Vector words =
          row < rows ? hn::LoadN(kFloats, source.data + row * source.stride + at, width - at)
                     : splat(0);
      hn::Store(words, kFloats, square + row * kSquareSide + at);
    }
  }
  return {square, kSquareSide};
}

// Buffers a finished square, and writes it out a few rows at a time while the tiles compute the
// next.
class Outbox {
 public:
  HWY_INLINE void take(Square square, const Delivery& to) {
    square.store(sums_, kSquareSide);
    square_ = square;
    to_ = to;
    sent_ = 0;
  }

  HWY_INLINE void send(Index rows) {
    const Delivery to = to_;
    const Index first = sent_, end = sent_ = std::min(first + rows, square_.rows);
    const Index columns = square_.columns;
    for (Index row = first; row < end; ++row) {
      float* sums = sums_ + row * kSquareSide;
      const Row out = to.start + row * to.stride;
      if (columns < kSquareSide) {
        scale(sums, 1, out, columns, to.accumulates);
        continue;
      }
      Vector low = hn::Load(kFloats, sums), high = hn::Load(kFloats, sums + kLanes);
      if (to.accumulates) {
        low = hn::Add(low, WholeVector{0}.load(out));
        high = hn::Add(high, WholeVector{kLanes}.load(out));
      }
      if (out.is_bf16) {
        const hn::Repartition<hwy::bfloat16_t, Floats> halves;
        write(hn::BitCast(kFloats, hn::OrderedDemote2To(halves, low, high)), out,
              to.is_non_temporal);
      } else {
        write(low, out, to.is_non_temporal);
        write(high, out + kLanes, to.is_non_temporal);
      }
    }
  }

 private:
  static HWY_INLINE void write(Vector bits, Row out, bool is_non_temporal) {
    if (is_non_temporal) return hn::Stream(bits, kFloats, static_cast<float*>(out.data));
    const hn::Repartition<std::uint8_t, Floats> bytes;
    hn::StoreU(hn::BitCast(bytes, bits), bytes, static_cast<std::uint8_t*>(out.data));
  }

  HWY_ALIGN float sums_[kSquareSide * kSquareSide];
  Square square_{0, 0};
  Delivery to_{nullptr, 0, false, false};
  Index sent_ = 0;
};

// A strip stays in the first-level cache while the panels stream from the second. The left
// operand's words must be contiguous, and its rows readable up to a multiple of 16.
void multiply_tiles(const PackedLeft& left, const PackedRight& right, Index words, const Tile& sums,
                    bool accumulate, Prefetcher& ahead, const Delivery* to) {
  shape_tiles();
  const Index whole = words / kTileSide * kTileSide, rest = words - whole;
  const Index steps = std::max<Index>(ceil_div(words, kTileSide), 1);
  const Index squares = ceil_div(sums.rows, kSquareSide) * ceil_div(sums.columns, kSquareSide);
  const Index lines_per_step = ceil_div(ahead.lines(), std::max<Index>(squares * steps, 1));
  const Index rows_per_step = ceil_div(kSquareSide, steps);
  HWY_ALIGN Word left_end[kSquareSide * kSquareSide], right_end[kTileSide * kSquareSide];
  HWY_ALIGN float short_sums[kSquareSide * kSquareSide];
  Outbox outbox;

  for (Index row = 0; row < sums.rows; row += kSquareSide) {
    const Index rows = std::min(kSquareSide, sums.rows - row);
    const Tiles strip{left.data + row * left.row_stride, left.row_stride};
    Tiles strip_end{strip.data + whole, strip.stride};
    if (rest > 0 && left.zeros_after != words)
      strip_end = padded_copy(strip_end, rows, rest, left_end);

    for (Index column = 0; column < sums.columns; column += kSquareSide) {
      const Square square{rows, std::min(kSquareSide, sums.columns - column)};
      const Tiles panel{right.data + column / kSquareSide * right.panel_stride, right.word_stride};
      Tiles panel_end{panel.data + whole * panel.stride, panel.stride};
      if (rest > 0 && right.zeros_after != words)
        panel_end = padded_copy(panel_end, rest, square.columns, right_end);
      float* const own_sums = sums.row(row) + column;
      const bool fills_tiles = rows % kTileSide == 0;

      if (!accumulate) {
        Square::clear();
      } else if (fills_tiles) {
        square.load(own_sums, sums.stride);
      } else {
        padded_copy({own_sums, sums.stride}, rows, square.columns, short_sums);
        square.load(short_sums, kSquareSide);
      }
      for (Index word = 0; word < whole; word += kTileSide) {
        square.add({strip.data + word, strip.stride},
                   {panel.data + word * panel.stride, panel.stride});
        ahead.prefetch_to_second_level(lines_per_step);
        outbox.send(rows_per_step);
      }
      if (rest > 0) {
        square.add(strip_end, panel_end);
        ahead.prefetch_to_second_level(lines_per_step);
      }
      outbox.send(kSquareSide);

      if (to != nullptr) {
        outbox.take(square, {to->start + (row * to->stride + column), to->stride, to->accumulates,
                             to->is_non_temporal});
      } else if (fills_tiles) {
        square.store(own_sums, sums.stride);
      } else {
        outbox.take({rows, round_up(square.columns, kTileSide)},
                    {own_sums, sums.stride, false, false});
      }
    }
  }
  outbox.send(kSquareSide);
}
