// Attention's softmax on a tile of scores. Each lane is a query, so nothing is summed across lanes.

// Scores that a query may not see, and the padding after the last query, become -∞.
HWY_INLINE void hide_scores(const ScoreTile& tile) {
  const Index padded = round_up(tile.queries, kLanes);
  for (Index key = 0; key < tile.keys; ++key) {
    const Index first = key - tile.lead, end = std::min(first + tile.window, tile.queries);
    if (first <= 0 && end == padded) continue;
    for (Index at = 0; at < padded; at += kLanes) {
      const auto before = [&](Index query) HWY_ATTR {
        return hn::FirstN(kFloats, std::clamp<Index>(query - at, 0, kLanes));
      };
      float* scores = tile.scores + key * kTileStride + at;
      hn::Store(hn::IfThenElse(hn::AndNot(before(first), before(end)), hn::Load(kFloats, scores),
                               splat(-INFINITY)),
                kFloats, scores);
    }
  }
}

// The values of two keys, an even one and the next, for a vector of queries.
template <bool kPairs>
struct TwoKeys {
  using Halves = hn::Repartition<hwy::bfloat16_t, Floats>;

  Vector even, odd;

  // Stores them as a left operand, whose depth is the queries.
  HWY_INLINE void store_by_key(Word* tile, Index key, Index query) const {
    if constexpr (kPairs) {
      const hn::Half<Halves> half;
      const auto rounded = hn::OrderedDemote2To(Halves(), even, odd);
      auto* row = reinterpret_cast<hwy::bfloat16_t*>(tile + key * kTileStride) + query;
      hn::Store(hn::LowerHalf(half, rounded), half, row);
      hn::Store(hn::UpperHalf(half, rounded), half, row + 2 * kTileStride);
    } else {
      store_by_query(tile, key, query);
    }
  }

  // Stores them as a right operand, whose depth is the keys.
  HWY_INLINE void store_by_query(Word* tile, Index key, Index query) const {
    if constexpr (kPairs) {
      static constexpr auto kInterleaved = [] {
        std::array<std::uint16_t, 2 * kLanes> order{};
        for (Index i = 0; i < 2 * kLanes; ++i) order[i] = i / 2 + i % 2 * kLanes;
        return order;
      }();
      const hn::RebindToUnsigned<Halves> bits;
      const auto rounded = hn::BitCast(bits, hn::OrderedDemote2To(Halves(), even, odd));
      const auto pairs =
          hn::TableLookupLanes(rounded, hn::SetTableIndices(bits, kInterleaved.data()));
      hn::Store(hn::BitCast(kFloats, pairs), kFloats, tile + key / 2 * kTileStride + query);
    } else {
      hn::Store(even, kFloats, tile + key * kTileStride + query);
      hn::Store(odd, kFloats, tile + (key + 1) * kTileStride + query);
    }
  }
};

// Keys are taken in twos, so an odd count is followed by one that no query sees.
HWY_INLINE void pad_keys(float* tile, Index keys, float value) {
  if (keys % 2 != 0) std::fill_n(tile + keys * kTileStride, kTileQueries, value);
}

template <bool kPairs>
void softmax_forward(const ScoreTile& shared_tile, float* largest, float* totals,
                     const Tile& sums) {
  const ScoreTile tile = shared_tile;
  hide_scores(tile);
  pad_keys(tile.scores, tile.keys, -INFINITY);
  const Vector factor = splat(tile.factor);
  for (Index at = 0; at < tile.queries; at += kLanes) {
    const auto score = [&](Index key) HWY_ATTR {
      return hn::Load(kFloats, tile.scores + key * kTileStride + at);
    };
    Vector even = splat(-INFINITY), odd = even;
    for (Index key = 0; key < tile.keys; key += 2) {
      even = hn::Max(even, score(key));
      odd = hn::Max(odd, score(key + 1));
    }
    const Vector before = hn::LoadU(kFloats, largest + at);
    const Vector shift = hn::Max(before, hn::Mul(hn::Max(even, odd), factor));
    const Vector shrink = exponential(hn::Sub(before, shift));
    hn::StoreU(shift, kFloats, largest + at);

    Vector total = splat(0);
    for (Index key = 0; key < tile.keys; key += 2) {
      const TwoKeys<kPairs> two{exponential(hn::MulSub(score(key), factor, shift)),
                                exponential(hn::MulSub(score(key + 1), factor, shift))};
      two.store_by_query(tile.scores, key, at);
      total = hn::Add(total, hn::Add(two.even, two.odd));
    }
    hn::StoreU(hn::MulAdd(hn::LoadU(kFloats, totals + at), shrink, total), kFloats, totals + at);
    for (Index row = 0; row < sums.rows; ++row) {
      float* sum = sums.row(row) + at;
      hn::Store(hn::Mul(hn::Load(kFloats, sum), shrink), kFloats, sum);
    }
  }
}

template <bool kPairs>
void softmax_backward(const ScoreTile& shared_tile, float* d_probabilities,
                      const float* log_sum_exp, const float* offsets, Word* d_scores) {
  const ScoreTile tile = shared_tile;
  hide_scores(tile);
  pad_keys(tile.scores, tile.keys, -INFINITY);
  pad_keys(d_probabilities, tile.keys, 0);
  const Vector factor = splat(tile.factor);
  for (Index at = 0; at < tile.queries; at += kLanes) {
    const Index count = tile.queries - at;
    const Vector shift = hn::LoadN(kFloats, log_sum_exp + at, count);
    const Vector offset = hn::Mul(hn::LoadN(kFloats, offsets + at, count), factor);
    const auto at_key = [&](const float* values, Index key)
                            HWY_ATTR { return hn::Load(kFloats, values + key * kTileStride + at); };
    for (Index key = 0; key < tile.keys; key += 2) {
      const TwoKeys<kPairs> p{exponential(hn::MulSub(at_key(tile.scores, key), factor, shift)),
                              exponential(hn::MulSub(at_key(tile.scores, key + 1), factor, shift))};
      const TwoKeys<kPairs> d{
          hn::Mul(p.even, hn::MulSub(at_key(d_probabilities, key), factor, offset)),
          hn::Mul(p.odd, hn::MulSub(at_key(d_probabilities, key + 1), factor, offset))};
      p.store_by_key(tile.scores, key, at);
      d.store_by_key(d_probabilities, key, at);
      if constexpr (kPairs) d.store_by_query(d_scores, key, at);
    }
  }
}

void write_columns(const Tile& sums, const float* divisors, const Operand& out) {
  for (Index column = 0; column < sums.columns; column += kLanes) {
    const Vector factor =
        divisors != nullptr ? hn::Div(splat(1), hn::LoadU(kFloats, divisors + column)) : splat(1);
    for_each_vector(sums.rows, [&](auto at) HWY_ATTR {
      Vector square[kLanes];
      HWY_UNROLL(16)
      for (Index i = 0; i < kLanes; ++i) {
        square[i] = hn::Mul(
            hn::Load(kFloats, sums.row(std::min(at.first + i, sums.rows - 1)) + column), factor);
      }
      transpose_square(square);
      for (Index i = 0; i < std::min(kLanes, sums.columns - column); ++i)
        at.store(out.line(column + i), square[i]);
    });
  }
}
