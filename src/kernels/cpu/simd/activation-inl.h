// Everything built on the exponential: softmax and SwiGLU.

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

void softmax_backward(float* scores, float* d_probabilities, float factor, float shift,
                      float offset, Row probabilities, Row d_scores, Index n) {
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector p = exponential(hn::MulSub(at.load(scores), splat(factor), splat(shift)));
    const Vector slope = hn::Mul(hn::Sub(at.load(d_probabilities), splat(offset)), splat(factor));
    at.store(probabilities, p);
    at.store(d_scores, hn::Mul(p, slope));
  });
}

void swiglu_forward(GatedRows sums, float weight, GatedRows saved, Row out, Index n) {
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector gate = at.store(saved.gate, at.load(sums.gate));
    const Vector up = at.store(saved.up, at.load(sums.up));
    at.store(out, hn::Mul(hn::Mul(hn::Mul(gate, sigmoid(gate)), up), splat(weight)));
  });
}

float swiglu_backward(float* d_out, GatedRows saved, float weight, GatedRows d_saved, Row out,
                      Index n) {
  Vector d_weight = splat(0);
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector gate = at.load(saved.gate);
    const Vector up = at.load(saved.up);
    const Vector gradient = at.load(d_out);
    const Vector open = sigmoid(gate);
    const Vector silu = hn::Mul(gate, open);
    const Vector slope = hn::MulAdd(silu, hn::Sub(splat(1), open), open);
    const Vector activation = hn::Mul(silu, up);
    const Vector weighted = hn::Mul(gradient, splat(weight));
    d_weight = hn::MulAdd(gradient, activation, d_weight);
    at.store(d_saved.gate, hn::Mul(hn::Mul(weighted, up), slope));
    at.store(d_saved.up, hn::Mul(weighted, silu));
    at.store(out, hn::Mul(activation, splat(weight)));
  });
  return sum_of(d_weight);
}
