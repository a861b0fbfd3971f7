#include "ops/norm.h"

#include <cmath>

#include "ops/elementwise.h"
#include "ops/rotary.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

constexpr float kEpsilon = 0.01F;  // It is large enough to affect the result.
constexpr double kTheta = 500;

// RMSNorm over the last axis, whatever the others are.
Array normalized(Array& x, Array& weight) {
  const Index n = weight.size(0);
  Array out(x.shape());
  for (Index first = 0; first < x.shape().elements(); first += n) {
    double squares = 0;
    for (Index i = 0; i < n; ++i) squares += x(first + i) * x(first + i);
    const double rms = std::sqrt(squares / static_cast<double>(n) + kEpsilon);
    for (Index i = 0; i < n; ++i) out(first + i) = x(first + i) / rms * weight(i);
  }
  return out;
}

Array rotated(Array x, const Index* positions) {
  const Index half = x.size(2) / 2;
  for (Index token = 0; token < x.size(0); ++token) {
    for (Index i = 0; i < half; ++i) {
      const double angle = static_cast<double>(positions[token]) /
                           std::pow(kTheta, static_cast<double>(i) / static_cast<double>(half));
      for (Index head = 0; head < x.size(1); ++head) {
        const double a = x(token, head, i), b = x(token, head, half + i);
        x(token, head, i) = a * std::cos(angle) - b * std::sin(angle);
        x(token, head, half + i) = a * std::sin(angle) + b * std::cos(angle);
      }
    }
  }
  return x;
}

std::vector<float> frequencies(Index half) {
  std::vector<float> all(half);
  for (Index i = 0; i < half; ++i)
    all[i] =
        static_cast<float>(std::pow(kTheta, -static_cast<double>(i) / static_cast<double>(half)));
  return all;
}

using Norm = KernelTest;

TEST_P(Norm, RmsNormMatchesTheReference) {
  for (const Shape& shape : {Shape{131, 3}, Shape{2, 32}, Shape{between(1, 6), between(33, 60)}}) {
    const Tensor input = random(shape, DType::f32);
    const Tensor weight = random({shape[1]}, DType::f32);
    const Tensor d_out = random(shape);
    const Tensor out = empty(shape);
    const NormSaved saved{empty(shape), empty({shape[0]}, DType::f32)};
    const Tensor d_input = random(shape, DType::f32);
    const Tensor d_weight = empty(weight.shape(), DType::f32);
    Array x = input, w = weight, dy = d_out, residual = d_input;
    run_on_any_threads({out, d_input, d_weight}, [&](Context& own) {
      rms_norm_forward(own, input, weight, kEpsilon, saved, out);
      rms_norm_backward(own, saved, weight, d_out, d_input, d_weight, Write::overwrite);
    });

    const auto loss = [&] {
      return inner_product(normalized(x, w), dy) + inner_product(x, residual);
    };
    EXPECT_TRUE(close(out, normalized(x, w), tolerance(1)));
    EXPECT_TRUE(close(d_input, numeric_gradient(x, loss), tolerance(2)));
    EXPECT_TRUE(close(d_weight, numeric_gradient(w, loss), tolerance(2)));
  }
}

// The gradients of `normalized` in closed form, for shapes too large to differentiate numerically.
std::pair<Array, Array> norm_gradients(Array& x, Array& weight, Array d_out) {
  const Index n = weight.size(0);
  Array d_input(x.shape()), d_weight(weight.shape());
  for (Index first = 0; first < x.shape().elements(); first += n) {
    double variance = kEpsilon, along = 0;
    for (Index i = 0; i < n; ++i) {
      variance += x(first + i) * x(first + i) / static_cast<double>(n);
      along += d_out(first + i) * weight(i) * x(first + i) / static_cast<double>(n);
    }
    for (Index i = 0; i < n; ++i) {
      d_input(first + i) =
          (d_out(first + i) * weight(i) - x(first + i) * along / variance) / std::sqrt(variance);
      d_weight(i) += d_out(first + i) * x(first + i) / std::sqrt(variance);
    }
  }
  return {d_input, d_weight};
}

TEST_P(Norm, RmsNormTakesWideAndStridedRowsInPlace) {
  for (const auto& [rows, first, width] :
       {std::array<Index, 3>{0, 0, 8}, {5, 8, 1024}, {3, 8, 2056}, {2, 1, 1031}, {261, 8, 72}}) {
    const Shape shape{rows, width};
    const Tensor whole = random({rows, first + width}), input = whole.slice(1, first, width);
    const Tensor weight = random({width}, DType::f32), d_out = random(shape);
    const NormSaved saved{empty(shape), empty({rows}, DType::f32)};
    const Tensor d_input = empty(shape, DType::f32), d_weight = empty({width}, DType::f32);
    Array x = input, w = weight;
    const Array before = whole.slice(1, 0, first);
    run_on_any_threads({whole, d_input, d_weight}, [&](Context& own) {
      rms_norm_forward(own, input, weight, kEpsilon, saved, input);
      rms_norm_backward(own, saved, weight, d_out, d_input, d_weight, Write::overwrite);
      rms_norm_backward(own, saved, weight, d_out, d_input, d_weight, Write::accumulate);
      scale_in_place(own, d_weight, 0.5F);
      fill(own, d_input, 0);
      rms_norm_backward(own, saved, weight, d_out, d_input, {}, Write::overwrite);
    });

    const auto [dx, dw] = norm_gradients(x, w, d_out);
    EXPECT_TRUE(close(input, normalized(x, w), tolerance(1)));
    EXPECT_TRUE(close(whole.slice(1, 0, first), before, 0));
    EXPECT_TRUE(close(d_input, dx, tolerance(2)));
    EXPECT_TRUE(close(d_weight, dw, tolerance(2)));
  }
}

TEST_P(Norm, HeadRotationTakesWideAndStridedHeads) {
  for (const Shape& shape :
       {Shape{0, 2, 16}, Shape{11, 5, 128}, Shape{7, 3, 96}, Shape{9, 2, 528}, Shape{9, 2, 522}}) {
    const HeadRotation rotation{random({shape[2]}, DType::f32), empty({20, shape[2]}, DType::f32),
                                random_integers(shape[0], 0, 19), kEpsilon};
    fill_rotary_table(context, frequencies(shape[2] / 2), 1, rotation.table);
    const auto some_heads = [&] {
      return random(shape.with(1, shape[1] + 1)).slice(1, 1, shape[1]);
    };
    const Tensor input = some_heads(), d_out = some_heads();
    const Tensor out = empty(shape), d_input = empty(shape), alone = empty(shape);
    const Tensor d_weight = empty({shape[2]}, DType::f32);
    run_on_any_threads({out, d_input, alone, d_weight}, [&](Context& own) {
      rotate_heads_forward(own, rotation, input, out);
      rotate_heads_backward(own, rotation, input, d_out, d_input, d_weight, Write::overwrite);
      rotate_heads_backward(own, rotation, input, d_out, d_input, d_weight, Write::accumulate);
      scale_in_place(own, d_weight, 0.5F);
      rotate_heads_backward(own, rotation, input, d_out, alone, {}, Write::overwrite);
    });

    Array x = input, w = rotation.weight;
    std::vector<Index> back(shape[0]);
    for (Index t = 0; t < shape[0]; ++t) back[t] = -rotation.positions.data<Index>()[t];
    const auto [dx, dw] = norm_gradients(x, w, rotated(d_out, back.data()));
    EXPECT_TRUE(
        close(out, rotated(normalized(x, w), rotation.positions.data<Index>()), tolerance(1)));
    EXPECT_TRUE(close(d_input, dx, tolerance(1)));
    EXPECT_TRUE(close(alone, d_input, 0));
    EXPECT_TRUE(close(d_weight, dw, tolerance(0)));
  }
}

TEST_P(Norm, NeighboursTurnAsHalvesDo) {
  for (const Index width : {6, 64}) {
    const Shape shape{40, 3, width};
    const HeadRotation rotation{{}, empty({20, width}, DType::f32), random_integers(40, 0, 19)};
    fill_rotary_table(context, frequencies(width / 2), 1, rotation.table);
    const Tensor whole = random(shape.with(2, width + 8)), ends = whole.slice(2, 8, width);
    const auto as_halves = [&](Array pairs) {
      Array halves(shape);
      for (Index i = 0; i < shape.elements(); ++i) {
        halves(i - i % width + i % 2 * width / 2 + i % width / 2) = pairs(i);
      }
      return halves;
    };
    const Array before = whole, want = rotated(as_halves(ends), rotation.positions.data<Index>());
    run_on_any_threads({whole}, [&](Context& own) {
      rotate_in_place(own, rotation, Pairing::neighbours, RopeDirection::forward, ends);
    });
    EXPECT_TRUE(close(as_halves(ends), want, tolerance(1)));
    rotate_in_place(context, rotation, Pairing::neighbours, RopeDirection::inverse, ends);
    EXPECT_TRUE(close(whole, before, tolerance(2)));
  }
}

TEST_P(Norm, APositionPastTheTableIsRefused) {
  const Index far = Index{1} << 40;
  const HeadRotation rotation{random({16}, DType::f32), random({4, 16}, DType::f32),
                              integers({far})};
  const Tensor heads = random({1, 2, 16});
  const std::function<void()> calls[] = {
      [&] { rotate_heads_forward(context, rotation, heads, heads); },
      [&] { rotate_heads_backward(context, rotation, heads, heads, heads, {}, Write::overwrite); },
      [&] {
        rotate_in_place(context, rotation, Pairing::neighbours, RopeDirection::inverse, heads);
      }};
  for (const auto& call : calls) {
    EXPECT_TRUE(refuses(
        [&] {
          call();
          context.backend().synchronize();
        },
        std::to_string(far)));
  }
}

TEST_P(Norm, HeadRotationMatchesTheReference) {
  for (const Shape& shape : {Shape{130, 1, 2}, Shape{3, 2, 32}, Shape{2, 3, 2 * between(3, 23)}}) {
    const HeadRotation rotation{random({shape[2]}, DType::f32), empty({20, shape[2]}, DType::f32),
                                random_integers(shape[0], 0, 19), kEpsilon};
    fill_rotary_table(context, frequencies(shape[2] / 2), 1, rotation.table);
    const Tensor input = random(shape);
    const Tensor out = empty(shape);
    const Tensor gradient = random(shape);
    const Tensor d_weight = empty({shape[2]}, DType::f32);
    Array x = input, w = rotation.weight, dy = gradient;
    run_on_any_threads({out, gradient, d_weight}, [&](Context& own) {
      rotate_heads_forward(own, rotation, input, out);
      rotate_heads_backward(own, rotation, input, gradient, gradient, d_weight, Write::overwrite);
    });

    const auto forward = [&] {
      return rotated(normalized(x, w), rotation.positions.data<Index>());
    };
    const auto loss = [&] { return inner_product(forward(), dy); };
    EXPECT_TRUE(close(out, forward(), tolerance(1)));
    EXPECT_TRUE(close(gradient, numeric_gradient(x, loss), tolerance(1)));
    EXPECT_TRUE(close(d_weight, numeric_gradient(w, loss), tolerance(0)));
  }
}

TEST_P(Norm, RotationWithoutANormMatchesTheReferenceAndTurnsBack) {
  const Shape shape{5, 3, 2 * between(1, 23)};
  const HeadRotation rotation{{}, empty({20, shape[2]}, DType::f32), random_integers(5, 0, 19)};
  fill_rotary_table(context, frequencies(shape[2] / 2), 1, rotation.table);
  const Tensor heads = random(shape),
               ends = random(shape.with(2, shape[2] + 3)).slice(2, 3, shape[2]);
  const Array heads_before = heads, ends_before = ends;
  rotate_heads_forward(context, rotation, heads, heads);
  rotate_in_place(context, rotation, Pairing::halves, RopeDirection::forward, ends);
  EXPECT_TRUE(close(heads, rotated(heads_before, rotation.positions.data<Index>()), tolerance(1)));
  EXPECT_TRUE(close(ends, rotated(ends_before, rotation.positions.data<Index>()), tolerance(1)));
  rotate_heads_backward(context, rotation, heads, heads, heads, {}, Write::overwrite);
  rotate_in_place(context, rotation, Pairing::halves, RopeDirection::inverse, ends);
  EXPECT_TRUE(close(heads, heads_before, tolerance(2)));
  EXPECT_TRUE(close(ends, ends_before, tolerance(2)));
}

TURNOUT_ON_EVERY_KERNEL(Norm);

}  // namespace
}  // namespace turnout::testing
