#include "ops/attention_sinks.h"

#include <cmath>

#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

class Sinks : public KernelTest {};

TEST_P(Sinks, ASinkIsOneMoreKeyWithNoValue) {
  const Shape shape{9, 3, 8};
  const Attention attention{random(shape), random(shape),
                            random(shape), {offsets_of({9}), 9},
                            empty(shape),  empty({3, 9}, DType::f32),
                            0.5F};
  const Tensor sinks = random({3}, DType::f32), d_out = random(shape),
               terms = empty({9, 3}, DType::f32);
  sinks.data<float>()[2] = 200;  // exp of it overflows.
  const AttentionHeads gradients{empty(shape), empty(shape), empty(shape)};
  attention_forward(context, attention);
  add_sinks(context, attention, sinks);
  attention_backward(context, attention, d_out, gradients);
  sink_gradient_terms(context, attention, sinks, d_out, terms);

  Array q = attention.queries, k = attention.keys, v = attention.values, logits = sinks,
        d_sinks(logits.shape());
  const auto attend = [&] {
    Array out(shape);
    for (Index row = 0; row < 27; ++row) {
      const Index t = row / 3, head = row % 3;
      double total = std::exp(logits(head));
      for (Index key = 0; key <= t; ++key) {
        double score = 0;
        for (Index i = 0; i < 8; ++i) score += 0.5 * q(t, head, i) * k(key, head, i);
        total += std::exp(score);
        for (Index i = 0; i < 8; ++i) out(t, head, i) += std::exp(score) * v(key, head, i);
      }
      for (Index i = 0; i < 8; ++i) out(t, head, i) /= total;
    }
    return out;
  };
  const auto loss = [&] { return inner_product(attend(), d_out); };
  for (Index i = 0; i < 27; ++i) d_sinks(i % 3) += terms.data<float>()[i];
  EXPECT_TRUE(close(attention.out, attend(), tolerance(3)));
  EXPECT_TRUE(close(d_sinks, numeric_gradient(logits, loss), tolerance(4)));
  EXPECT_TRUE(is_gradient(gradients.queries, q, loss, tolerance(4)));
  EXPECT_TRUE(is_gradient(gradients.keys, k, loss, tolerance(4)));
  EXPECT_TRUE(is_gradient(gradients.values, v, loss, tolerance(4)));
}

TURNOUT_ON_EVERY_KERNEL(Sinks);

}  // namespace

}  // namespace turnout::testing
