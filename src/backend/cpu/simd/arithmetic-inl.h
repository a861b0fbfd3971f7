// Scaling, sums, dot products and AdamW, a row at a time.

void scale(Row input, float factor, Row out, Index n, bool accumulate) {
  for_each_vector(n, [&](auto at) HWY_ATTR {
    at.store(out, accumulate ? hn::MulAdd(at.load(input), splat(factor), at.load(out))
                             : hn::Mul(at.load(input), splat(factor)));
  });
}

void sum_lines(const Operand& lines, std::span<const Index> picks, std::span<const Index> next,
               Row out, Index n, bool accumulate) {
  const Row start = lines.start;
  const Index stride = lines.line_stride, in_a_line = start.is_bf16 ? 32 : 16;
  for_each_vector(n, [&](auto at) HWY_ATTR {
    if ((at.first & (in_a_line - 1)) == 0) {
      for (const Index pick : next)
        __builtin_prefetch((start + (std::max<Index>(pick, 0) * stride + at.first)).data);
    }
    Vector sum = splat(0);
    for (const Index pick : picks) {
      if (pick >= 0) sum = hn::Add(sum, at.load(start + pick * stride));
    }
    at.store(out, accumulate ? hn::Add(sum, at.load(out)) : sum);
  });
}

// Two accumulators alternate, to hide the latency of the multiply-add.
HWY_INLINE float dot(Row first, Row second, Index n) {
  Vector sum = splat(0);
  Vector other = splat(0);
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector next = hn::MulAdd(at.load(first), at.load(second), other);
    other = sum;
    sum = next;
  });
  return sum_of(hn::Add(sum, other));
}

void add_products(Row first, Row second, float* sums, Index n) {
  for_each_vector(n, [&](auto at) HWY_ATTR {
    at.store(sums, hn::MulAdd(at.load(first), at.load(second), at.load(sums)));
  });
}

// Forward substitution: row i of the inverse is e_i - Σ over k < i of lower[i, k] · row k. Row k is
// zero past column k, so a vector of columns needs only the rows from its first on.
void invert_unit_lower(const Tile& lower, const Tile& out) {
  for (Index i = 0; i < out.rows; ++i) {
    for (Index first = 0; first < out.columns; first += kLanes) {
      const Vector columns = hn::Iota(kFloats, static_cast<float>(first));
      Vector sum = hn::IfThenElseZero(hn::Eq(columns, splat(static_cast<float>(i))), splat(1));
      Vector other = splat(0);
      for (Index k = first; k < i; ++k) {
        const Vector next =
            hn::NegMulAdd(splat(lower.row(i)[k]), hn::LoadU(kFloats, out.row(k) + first), other);
        other = sum;
        sum = next;
      }
      hn::StoreU(hn::Add(sum, other), kFloats, out.row(i) + first);
    }
  }
}

float maximum(float* values, Index n) {
  Vector largest = splat(values[0]);
  for_each_vector(n, [&](auto at) HWY_ATTR {
    largest = hn::Max(largest, at.or_else(at.load(values), largest));
  });
  return hn::ReduceMax(kFloats, largest);
}

void adamw(const AdamWRows& shared_rows, const AdamWFactors& shared_factors, Index n) {
  // Local copies stay in registers, whereas the compiler must assume that a store changes the
  // originals.
  const AdamWRows rows = shared_rows;
  const AdamWFactors f = shared_factors;
  // The moments of an idle expert decay until they are subnormal, where arithmetic is very slow.
  const auto flushed = [](Vector x) HWY_ATTR {
    return hn::IfThenZeroElse(hn::Lt(hn::Abs(x), splat(1e-36F)), x);
  };
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector gradient = hn::Mul(at.load(rows.gradient), splat(f.gradient_scale));
    const Vector mean =
        hn::MulAdd(at.load(rows.mean), splat(f.beta1), hn::Mul(gradient, splat(f.gain1)));
    const Vector square_mean = hn::MulAdd(at.load(rows.square_mean), splat(f.beta2),
                                          hn::Mul(hn::Mul(gradient, splat(f.gain2)), gradient));
    const Vector spread = hn::MulAdd(hn::Sqrt(square_mean), splat(f.correction2), splat(f.epsilon));
    const Vector weight = hn::NegMulAdd(splat(f.step_size), hn::Div(mean, spread),
                                        hn::Mul(at.load(rows.weight), splat(f.decay)));
    at.store(rows.mean, flushed(mean));
    at.store(rows.square_mean, flushed(square_mean));
    at.store(rows.weight, weight);
    if (rows.rounded.data != nullptr) at.store(rows.rounded, weight);
  });
}

// The compiler vectorises the two conversions, whose source the GPU shares.
void adamw_quantized(const AdamWRows& rows, std::uint16_t* HWY_RESTRICT state,
                     const AdamWFactors& factors, Index n) {
  constexpr Index kAtOnce = 512;
  const std::uint32_t step = factors.step;
  float mean[kAtOnce], square_mean[kAtOnce];
  for (Index first = 0; first < n; first += kAtOnce, state += kAtOnce) {
    const Index count = std::min(kAtOnce, n - first);
    for (Index i = 0; i < count; ++i) {
      mean[i] = moments::mean_of(state[i]);
      square_mean[i] = moments::square_mean_of(state[i]);
    }
    adamw({rows.weight + first, rows.gradient + first, mean, square_mean,
           rows.rounded.data != nullptr ? rows.rounded + first : rows.rounded},
          factors, count);
    for (Index i = 0; i < count; ++i)
      state[i] = moments::updated(state[i], mean[i], square_mean[i], step);
  }
}
