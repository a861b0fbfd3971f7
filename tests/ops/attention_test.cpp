#include "ops/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

struct AttentionReference {
  Array q, k, v, d_out;
  double scale;
  Index window;
  Array out{d_out.shape()}, dq{q.shape()}, dk{k.shape()}, dv{v.shape()};

  void attend(Index first_key, Index query, Index head) {
    const Index n = q.size(2), shared = head / (q.size(1) / k.size(1));
    if (window > 0) first_key = std::max(first_key, query + 1 - window);
    std::vector<double> weights(query + 1), slopes(query + 1);
    double total = 0, mean_slope = 0;
    for (Index key = first_key; key <= query; ++key) {
      double score = 0;
      for (Index i = 0; i < n; ++i) score += scale * q(query, head, i) * k(key, shared, i);
      for (Index i = 0; i < v.size(2); ++i)
        slopes[key] += d_out(query, head, i) * v(key, shared, i);
      weights[key] = std::exp(score);
      total += weights[key];
      mean_slope += weights[key] * slopes[key];
    }
    for (Index key = first_key; key <= query; ++key) {
      const double p = weights[key] / total;
      const double d_score = scale * p * (slopes[key] - mean_slope / total);
      for (Index i = 0; i < v.size(2); ++i) {
        out(query, head, i) += p * v(key, shared, i);
        dv(key, shared, i) += p * d_out(query, head, i);
      }
      for (Index i = 0; i < n; ++i) {
        dq(query, head, i) += d_score * k(key, shared, i);
        dk(key, shared, i) += d_score * q(query, head, i);
      }
    }
  }
};

class CausalAttention : public KernelTest {
 protected:
  Index window = 0, wider_values = 0;

  Attention make(const std::vector<Index>& lengths, Index heads, Index kv_heads, Index head_dim) {
    const Index value_dim = head_dim + wider_values;
    const Index tokens = std::accumulate(lengths.begin(), lengths.end(), Index{0});
    return {.queries = random({tokens, heads, head_dim}),
            .keys = random({tokens, kv_heads, head_dim}),
            .values = random({tokens, kv_heads, value_dim}),
            .documents = {offsets_of(lengths), std::ranges::max(lengths)},
            .out = empty({tokens, heads, value_dim}),
            .log_sum_exp = empty({heads, tokens}, DType::f32),
            .scale = 1 / std::sqrt(static_cast<float>(head_dim)),
            .window = window};
  }

  void check(const std::vector<Index>& lengths, Index heads, Index kv_heads, Index head_dim) {
    SCOPED_TRACE(::testing::PrintToString(lengths) +
                 Shape({heads, kv_heads, head_dim}).to_string());
    const Attention a = make(lengths, heads, kv_heads, head_dim);
    const Tensor d_out = random(a.out.shape());
    const AttentionHeads d{empty(a.queries.shape()), empty(a.keys.shape()),
                           empty(a.values.shape())};
    run_on_any_threads({a.out, d.queries, d.keys, d.values}, [&](Context& own) {
      attention_forward(own, a);
      attention_backward(own, a, d_out, d);
    });

    AttentionReference want{a.queries, a.keys, a.values, d_out, a.scale, window};
    Index first = 0;
    for (const Index length : lengths) {
      for (Index i = 0; i < length * heads; ++i) want.attend(first, first + i / heads, i % heads);
      first += length;
    }
    EXPECT_TRUE(close(a.out, want.out, tolerance(2)));
    EXPECT_TRUE(close(d.queries, want.dq, tolerance(4)));
    EXPECT_TRUE(close(d.keys, want.dk, tolerance(4)));
    EXPECT_TRUE(close(d.values, want.dv, tolerance(2)));
  }
};

TEST_P(CausalAttention, RandomDocumentsMatchTheReference) {
  for (int trial = 0; trial < 6; ++trial) {
    const Index kv_heads = between(1, 2);
    check({between(5, 60), between(0, 1), between(1, 30)}, kv_heads * between(1, 3), kv_heads,
          between(3, 40));
  }
}

TEST_P(CausalAttention, LongDocumentsCrossEveryBlock) {
  check({571}, 1, 1, 6);
  check({3, 150}, 1, 1, 130);
}

TEST_P(CausalAttention, LengthsAndWindowsAtTheEdgesOfTiles) {
  for (const Index size : {0, 2, 64, 65}) {
    window = size;
    check({63, 64, 65, 193}, 1, 1, 3);
  }
}

TEST_P(CausalAttention, WindowsAndValuesOfAnotherWidthMatchTheReference) {
  for (const Index size : {Index{2}, between(3, 30)}) {
    window = size;
    wider_values = between(-8, 20);
    check({between(31, 60), 2}, 2, 1, between(10, 20));
  }
  window = 140;
  wider_values = -120;
  check({290}, 1, 1, 130);
  window = 7;
  wider_values = 0;
  check({571}, 1, 1, 6);
}

TEST_P(CausalAttention, CachedKeysGiveTheSameLastRows) {
  window = 270;
  const Attention whole = make({300}, 2, 1, 70);
  attention_forward(context, whole);
  for (const Index fresh : {1, 61}) {
    Attention tail = whole;
    tail.queries = whole.queries.slice(0, 300 - fresh, fresh);
    tail.documents = {offsets_of({fresh}), fresh};
    tail.out = empty(tail.queries.shape());
    tail.log_sum_exp = empty({2, fresh}, DType::f32);
    attention_forward(context, tail);
    EXPECT_TRUE(close(tail.out, whole.out.slice(0, 300 - fresh, fresh), tolerance(2)));
  }
}

TEST_P(CausalAttention, HugeScoresPickOneValue) {
  Attention a = make({40}, 1, 1, 64);
  a.queries = a.keys = random(a.queries.shape(), 30);
  attention_forward(context, a);
  EXPECT_TRUE(close(a.out, a.values, tolerance(0) + 1e-3));
}

TURNOUT_ON_EVERY_KERNEL(CausalAttention);

}  // namespace
}  // namespace turnout::testing
