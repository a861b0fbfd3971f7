// RMSNorm, alone and fused with RoPE. ops/norm.h and ops/rotary.h give the formulas.

HWY_INLINE float inverse_rms_of(Row input, Index n, float epsilon) {
  return 1 / std::sqrt(dot(input, input, n) / static_cast<float>(n) + epsilon);
}

float norm_forward(Row input, float* weight, float epsilon, Row normalized, Row out, Index n) {
  const float inverse_rms = inverse_rms_of(input, n, epsilon);
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector unit = hn::Mul(at.load(input), splat(inverse_rms));
    at.store(normalized, unit);
    at.store(out, hn::Mul(unit, at.load(weight)));
  });
  return inverse_rms;
}

// RMSNorm's backward pass, in which the normalised input is `source` times `to_unit`.
HWY_INLINE void norm_gradient(Row d_out, Row source, float to_unit, float* weight,
                              float inverse_rms, Row d_input, bool accumulate, float* d_weight,
                              Index n) {
  Vector sum = splat(0);
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector product = hn::Mul(at.load(d_out), hn::Mul(at.load(source), splat(to_unit)));
    at.store(d_weight, hn::Add(at.load(d_weight), product));
    sum = hn::MulAdd(product, at.load(weight), sum);
  });
  const Vector radial = splat(to_unit * sum_of(sum) / static_cast<float>(n));
  for_each_vector(n, [&](auto at) HWY_ATTR {
    const Vector tangent =
        hn::NegMulAdd(at.load(source), radial, hn::Mul(at.load(d_out), at.load(weight)));
    at.store(d_input,
             hn::MulAdd(tangent, splat(inverse_rms), accumulate ? at.load(d_input) : splat(0)));
  });
}

void norm_backward(Row d_out, Row normalized, float* weight, float inverse_rms, Row d_input,
                   float* d_weight, Index n) {
  norm_gradient(d_out, normalized, 1, weight, inverse_rms, d_input, true, d_weight, n);
}

void rotate_forward(const RotaryRow& rotary, Row input, Row out) {
  float* weight = rotary.weight;
  float* angles = rotary.cosines_then_sines;
  const Index n = rotary.head_dim;
  const Index half = n / 2;
  for (Index head = 0; head < rotary.heads; ++head, input = input + n, out = out + n) {
    const Vector inverse_rms =
        splat(weight != nullptr ? inverse_rms_of(input, n, rotary.epsilon) : 1);
    for_each_vector(half, [&](auto at) HWY_ATTR {
      Vector x = at.load(input);
      Vector y = at.load(input + half);
      if (weight != nullptr) {
        x = hn::Mul(hn::Mul(x, inverse_rms), at.load(weight));
        y = hn::Mul(hn::Mul(y, inverse_rms), at.load(weight + half));
      }
      const Vector cosine = at.load(angles);
      const Vector sine = at.load(angles + half);
      at.store(out, hn::NegMulAdd(y, sine, hn::Mul(x, cosine)));
      at.store(out + half, hn::MulAdd(x, sine, hn::Mul(y, cosine)));
    });
  }
}

void rotate_backward(const RotaryRow& rotary, Row input, Row d_out, Row d_input, float* d_weight,
                     float* scratch) {
  float* angles = rotary.cosines_then_sines;
  const Index n = rotary.head_dim;
  const Index half = n / 2;
  for (Index first = 0; first < rotary.heads * n; first += n) {
    const Row gradient = d_out + first;
    const Row unrotated = rotary.weight != nullptr ? scratch : d_input + first;
    for_each_vector(half, [&](auto at) HWY_ATTR {
      const Vector x = at.load(gradient);
      const Vector y = at.load(gradient + half);
      const Vector cosine = at.load(angles);
      const Vector sine = at.load(angles + half);
      at.store(unrotated, hn::MulAdd(y, sine, hn::Mul(x, cosine)));
      at.store(unrotated + half, hn::NegMulAdd(x, sine, hn::Mul(y, cosine)));
    });
    if (rotary.weight == nullptr) continue;
    const float inverse_rms = inverse_rms_of(input + first, n, rotary.epsilon);
    norm_gradient(scratch, input + first, inverse_rms, rotary.weight, inverse_rms, d_input + first,
                  false, d_weight, n);
  }
}
