#include "ops/vocabulary.h"

#include <cmath>

#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

using Vocabulary = KernelTest;

TEST_P(Vocabulary, HeadMatchesTheReference) {
  constexpr float kScale = 0.25, kLogitScale = 0.7F;
  for (const auto& [tokens, words, hidden] :
       {std::array<Index, 3>{1030, 5, 7}, {6, 2100, 9}, {between(2, 30), between(2, 90), 33}}) {
    const Tensor input = random({tokens, hidden});
    const Tensor weight = random({words, hidden});
    const Tensor targets = random_integers(tokens, kNoTarget, words - 1);
    std::vector<Index> scored;
    for (Index t = 0; t < tokens; ++t) {
      if (targets.data<Index>()[t] != kNoTarget) scored.push_back(t);
    }
    const Targets listed{targets, integers(scored)};
    const Tensor losses = empty({tokens}, DType::f32);
    const HeadGradients d{kScale, empty(input.shape(), DType::f32),
                          empty(weight.shape(), DType::f32)};
    run_on_any_threads({losses, d.input, d.weight}, [&](Context& own) {
      head_cross_entropy(own, input, {weight, kLogitScale}, listed, losses, d);
    });

    Array x = input, w = weight, want(losses.shape()), dx(x.shape()), dw(w.shape());
    for (Index t = 0; t < tokens; ++t) {
      const Index target = targets.data<Index>()[t];
      if (target == kNoTarget) continue;
      std::vector<double> logits(words);
      double total = 0;
      for (Index v = 0; v < words; ++v) {
        for (Index h = 0; h < hidden; ++h) logits[v] += kLogitScale * x(t, h) * w(v, h);
        total += std::exp(logits[v]);
      }
      want(t) = std::log(total) - logits[target];
      for (Index v = 0; v < words; ++v) {
        const double d_logit =
            kScale * kLogitScale * (std::exp(logits[v]) / total - (v == target ? 1 : 0));
        for (Index h = 0; h < hidden; ++h) {
          dx(t, h) += d_logit * w(v, h);
          dw(v, h) += d_logit * x(t, h);
        }
      }
    }
    EXPECT_TRUE(close(losses, want, tolerance(0)));
    EXPECT_TRUE(close(d.input, dx, tolerance(2)));
    EXPECT_TRUE(close(d.weight, dw, tolerance(2)));

    const Tensor losses_alone = empty({tokens}, DType::f32);
    head_cross_entropy(context, input, {weight, kLogitScale}, listed, losses_alone);
    EXPECT_TRUE(close(losses_alone, losses, 0));
  }
}

TEST_P(Vocabulary, EmbeddingGathersRowsAndSumsTheirGradients) {
  constexpr Index kTokens = 50, kWords = 11, kHidden = 21, kFrozen = 4;
  const Tensor table = random({kWords, kHidden});
  const Tensor ids = random_integers(kTokens, 0, kWords - 2);
  const Tensor d_out = random({kTokens, kHidden}, DType::f32);
  const Tensor out = empty(d_out.shape(), DType::f32);
  const Tensor d_table = empty(table.shape(), DType::f32);
  run_on_any_threads({out, d_table}, [&](Context& own) {
    embed_forward(own, table, ids, out);
    embed_backward(own, d_out, ids, kFrozen, d_table, Write::overwrite);
    embed_backward(own, d_out, ids, kFrozen, d_table, Write::accumulate);
  });

  Array dy = d_out, want(table.shape());
  for (Index t = 0; t < kTokens; ++t) {
    const Index id = ids.data<Index>()[t];
    EXPECT_TRUE(close(out[t], table[id], 0));
    for (Index h = 0; h < kHidden && id != kFrozen; ++h) want(id, h) += 2 * dy(t, h);
  }
  EXPECT_TRUE(close(d_table, want, tolerance(0)));
  EXPECT_TRUE(
      refuses([&] { embed_forward(context, table, integers({kWords}), out.slice(0, 0, 1)); },
              "tokens[0] is 11"));
}

TURNOUT_ON_EVERY_KERNEL(Vocabulary);

}  // namespace
}  // namespace turnout::testing
