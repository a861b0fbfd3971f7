// Everything built on the exponential: softmax and the experts' activations.

// Within 2e-7 of exp(x), for x up to 88. Results that would be subnormal are 0, and NaN stays NaN.
HWY_INLINE Vector exponential(Vector x) {
  // Adding 1.5 · 2^23 rounds to an integer, and leaves it with its bias in the lowest bits.
  const Vector rounder = splat(12582912.0F + 127);
  const Vector biased = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), rounder);
  const Vector power = hn::Sub(biased, rounder);
  // ln 2 in two parts, the first short enough for its product to be exact.
  Vector rest = hn::NegMulAdd(power, splat(0.693359375F), x);
  rest = hn::NegMulAdd(power, splat(-2.12194440e-4F), rest);

  // Fitted to exp on [-ln 2 / 2, ln 2 / 2], for the least largest relative error.
  Vector series = splat(0.00829031598F);
  series = hn::MulAdd(series, rest, splat(0.0418979302F));
  series = hn::MulAdd(series, rest, splat(0.166676357F));
  series = hn::MulAdd(series, rest, splat(0.499991506F));
  series = hn::MulAdd(series, rest, splat(0.999999702F));
  series = hn::MulAdd(series, rest, splat(1));

  const auto exponent = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), biased));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87)), hn::Mul(series, hn::BitCast(kFloats, exponent)));
}

HWY_INLINE Vector sigmoid(Vector x) {
  return hn::Div(splat(1), hn::Add(splat(1), exponential(hn::Min(hn::Neg(x), splat(80)))));
}

float exponentiate(float* values, float factor, float shift, Row out, Index n) {
  Vector sum = splat(0);
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector result = exponential(hn::MulSub(at.load(values), splat(factor), splat(shift)));
    at.store(out, result);
    sum = hn::Add(sum, at.or_else(result, splat(0)));
  });
  return sum_of(sum);
}

void sigmoid_row(float* values, float* out, Index n) {
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector x = at.load(values);
    at.store(out, hn::IfThenElse(hn::IsNaN(x), x, sigmoid(x)));
  });
}

struct ValueAndSlope {
  Vector value, slope;
};

// The normal distribution's tail is from Abramowitz and Stegun, 7.1.26: within 1e-7.
HWY_INLINE ValueAndSlope exact_gelu(Vector x) {
  const Vector bell = exponential(hn::Mul(hn::Mul(x, x), splat(-0.5F)));
  const Vector t = hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.231641888F), splat(1)));
  Vector series = splat(0.530702715F);
  series = hn::MulAdd(series, t, splat(-0.726576014F));
  series = hn::MulAdd(series, t, splat(0.710706871F));
  series = hn::MulAdd(series, t, splat(-0.142248368F));
  series = hn::MulAdd(series, t, splat(0.127414796F));
  const Vector tail = hn::Mul(hn::Mul(series, t), bell);
  const Vector open = hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail));
  return {hn::Mul(x, open), hn::MulAdd(hn::Mul(x, bell), splat(0.398942280F), open)};
}

// The value and derivative of x · sigmoid(inner), given inner and its derivative.
HWY_INLINE ValueAndSlope times_sigmoid(Vector x, Vector inner, Vector inner_slope) {
  const Vector open = sigmoid(inner);
  const Vector value = hn::Mul(x, open);
  return {value, hn::MulAdd(value, hn::Mul(hn::Sub(splat(1), open), inner_slope), open)};
}

// The function never changes within a loop, so choosing it is a branch that is always predicted.
HWY_INLINE ValueAndSlope apply(Activation::Function function, Vector x) {
  using enum Activation::Function;
  if (function == silu) return times_sigmoid(x, x, splat(1));
  if (function == quick_gelu) return times_sigmoid(x, hn::Mul(x, splat(1.702F)), splat(1.702F));
  if (function == relu_squared) {
    const Vector positive = hn::IfThenZeroElse(hn::Lt(x, splat(0)), x);
    return {hn::Mul(positive, positive), hn::Add(positive, positive)};
  }
  if (function == gelu_tanh) {  // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 1.59576912F;
    constexpr float kCubic = 0.044715F * kLinear;
    const Vector square = hn::Mul(x, x);
    return times_sigmoid(x, hn::Mul(x, hn::MulAdd(square, splat(kCubic), splat(kLinear))),
                         hn::MulAdd(square, splat(3 * kCubic), splat(kLinear)));
  }
  return exact_gelu(x);
}

// NaN stays NaN.
HWY_INLINE ValueAndSlope clamped(Vector x, float lowest, float highest) {
  const auto is_low = hn::Lt(x, splat(lowest)), is_high = hn::Gt(x, splat(highest));
  return {hn::IfThenElse(is_low, splat(lowest), hn::IfThenElse(is_high, splat(highest), x)),
          hn::IfThenZeroElse(hn::Or(is_low, is_high), splat(1))};
}

HWY_INLINE ValueAndSlope gate_side(Activation activation, Vector gate) {
  if (!activation.is_clamped()) return apply(activation.function, gate);
  const ValueAndSlope inner = clamped(gate, -INFINITY, activation.limit);
  const ValueAndSlope outer = apply(activation.function, inner.value);
  return {outer.value, hn::Mul(outer.slope, inner.slope)};
}

HWY_INLINE ValueAndSlope up_side(Activation activation, Vector up) {
  if (!activation.is_clamped()) return {up, splat(1)};
  const ValueAndSlope inner = clamped(up, -activation.limit, activation.limit);
  return {hn::Add(inner.value, splat(activation.up_offset)), inner.slope};
}

HWY_INLINE ValueAndSlope apply(Pointwise function, Vector x) {
  using Function = Pointwise::Function;
  if (function.function == Function::identity) return {x, splat(1)};
  if (function.function == Function::silu) return times_sigmoid(x, x, splat(1));
  if (function.function == Function::clamp) return clamped(x, -function.limit, function.limit);
  // tanh(u) is 2 · sigmoid(2u) - 1.
  const bool is_cap = function.function == Function::soft_cap;
  const Vector inner = is_cap ? hn::Mul(x, splat(2 / function.limit)) : x;
  const Vector open = hn::IfThenElse(hn::IsNaN(x), x, sigmoid(inner));
  const Vector slope = hn::Mul(open, hn::Sub(splat(1), open));
  if (!is_cap) return {open, slope};
  return {hn::MulSub(open, splat(2 * function.limit), splat(function.limit)),
          hn::Mul(slope, splat(4))};
}

void pointwise(Pointwise function, const PointwiseRows& shared_rows, Index n) {
  const PointwiseRows rows = shared_rows;
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const ValueAndSlope point = apply(function, at.load(rows.input));
    const Vector factor = rows.factor.data != nullptr ? at.load(rows.factor) : splat(1);
    if (rows.out.data != nullptr) {
      at.store(rows.out, hn::Mul(point.value, factor));
      return;
    }
    const Vector gradient = at.load(rows.d_out);
    if (rows.d_input.data != nullptr)
      at.store(rows.d_input, hn::Mul(hn::Mul(gradient, point.slope), factor));
    if (rows.d_factor.data != nullptr) at.store(rows.d_factor, hn::Mul(gradient, point.value));
  });
}

// Compiles the body a second time for SwiGLU in bf16, with no branches left in its loop.
template <class Body>
HWY_INLINE auto with_usual_case(Activation activation, const ActivationRow& row, const Body& body) {
  constexpr Activation kUsual{Activation::Function::silu, true};
  const bool is_usual = activation == kUsual && row.is_bf16;
  return is_usual ? body(kUsual, DType::bf16)
                  : body(activation, row.is_bf16 ? DType::bf16 : DType::f32);
}

void activate(Activation chosen, float* gate_sums, float* up_sums, const ActivationRow& row,
              Index n) {
  with_usual_case(chosen, row, [&](Activation activation, DType dtype) TURNOUT_INLINE_LAMBDA {
    const Row gates(row.gate, dtype), ups(row.up, dtype), out(row.out, dtype);
    const Vector weight = splat(row.weight);
    for_each_vector(n, [&](auto at) TURNOUT_INLINE_LAMBDA {
      const Vector gate = at.store(gates, at.load(gate_sums));
      const Vector up =
          activation.gated ? up_side(activation, at.store(ups, at.load(up_sums))).value : splat(1);
      at.store(out, hn::Mul(hn::Mul(gate_side(activation, gate).value, up), weight));
    });
  });
}

void activate_backward(Activation chosen, float* d_out, const ActivationRow& row, Index n,
                       float* d_weights) {
  with_usual_case(chosen, row, [&](Activation activation, DType dtype) TURNOUT_INLINE_LAMBDA {
    const Row gates(row.gate, dtype), ups(row.up, dtype), out(row.out, dtype);
    const Row d_gates(row.d_gate, dtype), d_ups(row.d_up, dtype);
    const Vector weight = splat(row.weight);
    Vector d_weight = splat(0);
    for_each_vector(n, [&](auto at) TURNOUT_INLINE_LAMBDA {
      const ValueAndSlope gate = gate_side(activation, at.load(gates));
      const auto [up, up_slope] =
          activation.gated ? up_side(activation, at.load(ups)) : ValueAndSlope{splat(1), splat(0)};
      const Vector gradient = at.load(d_out);
      const Vector result = hn::Mul(gate.value, up);
      const Vector weighted = hn::Mul(gradient, weight);
      d_weight = hn::MulAdd(gradient, result, d_weight);
      at.store(d_gates, hn::Mul(hn::Mul(weighted, up), gate.slope));
      if (activation.gated) at.store(d_ups, hn::Mul(hn::Mul(weighted, gate.value), up_slope));
      at.store(out, hn::Mul(result, weight));
      if ((at.first + kLanes) % kSummedColumns == 0 || at.first + kLanes >= n) {
        *d_weights++ = sum_of(d_weight);
        d_weight = splat(0);
      }
    });
  });
}
