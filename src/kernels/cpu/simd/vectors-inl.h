// Loading and storing rows of either type as vectors of f32.

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr Index kLanes = hn::MaxLanes(kFloats);
static_assert(kLanes >= 4 && kLanes <= kMostLanes);

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE float sum_of(Vector lanes) { return hn::ReduceSum(kFloats, lanes); }

template <class Tag>
HWY_INLINE hn::Vec<Tag> load_bf16(Tag tag, const void* source) {
  const hn::Rebind<hwy::bfloat16_t, Tag> halves;
  return hn::PromoteTo(tag, hn::LoadU(halves, static_cast<const hwy::bfloat16_t*>(source)));
}

// Lanes [first, first + kLanes) of a row. A row's type never changes within a loop, so testing it
// is a branch that is always predicted.
struct WholeVector {
  Index first;

  HWY_INLINE Vector load(Row row) const {
    return row.is_bf16 ? load_bf16(kFloats, static_cast<Bf16*>(row.data) + first)
                       : hn::LoadU(kFloats, static_cast<float*>(row.data) + first);
  }

  // Returns what a later load would see.
  HWY_INLINE Vector store(Row row, Vector values) const {
    if (!row.is_bf16) {
      hn::StoreU(values, kFloats, static_cast<float*>(row.data) + first);
      return values;
    }
    const hn::Rebind<hwy::bfloat16_t, Floats> halves;
    const auto rounded = hn::DemoteTo(halves, values);
    hn::StoreU(rounded, halves, static_cast<hwy::bfloat16_t*>(row.data) + first);
    return hn::PromoteTo(kFloats, rounded);
  }

  static HWY_INLINE Vector or_else(Vector values, Vector /*filler*/) { return values; }
};

// The end of a row. Lanes past it load as zero and are not stored.
struct PartialVector {
  Index first, count;

  HWY_NOINLINE Vector load(Row row) const {
    float padded[kLanes] = {};
    std::memcpy(padded, (row + first).data, count * (row.is_bf16 ? 2 : 4));
    row.data = padded;
    return WholeVector{0}.load(row);
  }

  HWY_NOINLINE Vector store(Row row, Vector values) const {
    float padded[kLanes];
    void* target = (row + first).data;
    row.data = padded;
    const Vector stored = WholeVector{0}.store(row, values);
    std::memcpy(target, padded, count * (row.is_bf16 ? 2 : 4));
    return stored;
  }

  HWY_INLINE Vector or_else(Vector values, Vector filler) const {
    return hn::IfThenElse(hn::FirstN(kFloats, count), values, filler);
  }
};

template <class Body>
HWY_INLINE void for_each_vector(Index n, const Body& body) {
  Index first = 0;
  for (; first + kLanes <= n; first += kLanes) body(WholeVector{first});
  if (first < n) body(PartialVector{first, n - first});
}
