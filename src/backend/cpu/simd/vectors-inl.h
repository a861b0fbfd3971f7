// Loading and storing rows of either type as vectors of f32.

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr Index kLanes = hn::MaxLanes(kFloats);
static_assert(kLanes >= 4 && kLanes <= kMostLanes);

#undef TURNOUT_INLINE_LAMBDA
#define TURNOUT_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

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

  // Returns the values as they were rounded, which is what a later load would see.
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

// With masks a partial access is one instruction. Without them it is too long to inline.
#undef TURNOUT_PARTIAL
#if HWY_MEM_OPS_MIGHT_FAULT
#define TURNOUT_PARTIAL HWY_NOINLINE
#else
#define TURNOUT_PARTIAL HWY_INLINE
#endif

// The end of a row. Lanes past it load as zero and are not stored.
struct PartialVector {
  using Halves = hn::Rebind<hwy::bfloat16_t, Floats>;
  using Bits = hn::Rebind<std::uint16_t, Floats>;

  Index first, count;

  TURNOUT_PARTIAL Vector load(Row row) const {
    if (!row.is_bf16) return hn::LoadN(kFloats, static_cast<float*>(row.data) + first, count);
    const auto bits = hn::LoadN(Bits(), static_cast<std::uint16_t*>(row.data) + first, count);
    return hn::PromoteTo(kFloats, hn::BitCast(Halves(), bits));
  }

  TURNOUT_PARTIAL Vector store(Row row, Vector values) const {
    if (!row.is_bf16) {
      hn::StoreN(values, kFloats, static_cast<float*>(row.data) + first, count);
      return values;
    }
    const auto rounded = hn::DemoteTo(Halves(), values);
    hn::StoreN(hn::BitCast(Bits(), rounded), Bits(), static_cast<std::uint16_t*>(row.data) + first,
               count);
    return hn::PromoteTo(kFloats, rounded);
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
