#include "ops/vocabulary.h"

#include <cmath>
#include <numeric>

#include "emulator/emulator.h"
#include "ops/elementwise.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

using Vocabulary = KernelTest;

TEST_P(Vocabulary, HeadMatchesTheReference) {
  constexpr float kScale = 0.25, kLogitScale = 0.7F;
  for (const auto& [tokens, vocabulary, hidden] : {std::array<Index, 3>{1030, 5, 7},
                                                   {6, 2100, 9},
                                                   {4, 8203, 8},
                                                   {9, 600, 16},
                                                   {between(2, 30), between(2, 90), 33}}) {
    const Tensor input = random({tokens, hidden});
    const Tensor weight = random({vocabulary, hidden});
    const Tensor targets = random_integers(tokens, kNoTarget, vocabulary - 1);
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
      std::vector<double> logits(vocabulary);
      double total = 0;
      for (Index v = 0; v < vocabulary; ++v) {
        for (Index h = 0; h < hidden; ++h) logits[v] += kLogitScale * x(t, h) * w(v, h);
        total += std::exp(logits[v]);
      }
      want(t) = std::log(total) - logits[target];
      for (Index v = 0; v < vocabulary; ++v) {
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

TEST_P(Vocabulary, RunsOfTheHeadGetTheirRowsOfItsGradient) {
  constexpr Index kTokens = 1030, kWords = 37, kHidden = 8;
  const Tensor input = random({kTokens, kHidden}), weight = random({kWords, kHidden});
  std::vector<Index> all(kTokens);
  std::iota(all.begin(), all.end(), 0);
  const Targets targets{random_integers(kTokens, 0, kWords - 1), integers(all)};
  const Tensor losses = empty({kTokens}, DType::f32), d_input = empty(input.shape(), DType::f32);
  const Tensor whole = empty(weight.shape(), DType::f32), rows = empty({4, kHidden}, DType::f32);
  const std::vector<HeadGradients::Run> runs{{1, 3}, {kWords - 1, 1}};
  head_cross_entropy(context, input, {weight}, targets, losses, {1, d_input, whole});
  head_cross_entropy(context, input, {weight}, targets, losses,
                     {1, d_input, rows, Write::overwrite, runs});
  EXPECT_TRUE(close(rows.slice(0, 0, 3), whole.slice(0, 1, 3), tolerance(0)));
  EXPECT_TRUE(close(rows[3], whole[kWords - 1], tolerance(0)));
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
  EXPECT_TRUE(refuses(
      [&] {
        embed_forward(context, table, integers({kWords}), out.slice(0, 0, 1));
        context.backend().synchronize();
      },
      is_on_gpu() ? "row 11" : "tokens[0] is 11"));
}

TEST_P(Vocabulary, FrequentTokensAreAllAdded) {
  constexpr Index kWords = 8, kHidden = 24, kFrozen = 2;
  // Once sorted, runs start and end on, before and after the edges of chunks of 64.
  std::vector<Index> listed;
  for (const auto& [id, count] :
       {std::array<Index, 2>{0, 64}, {1, 129}, {kFrozen, 140}, {3, 1}, {5, 62}, {7, 200}}) {
    listed.insert(listed.end(), count, id);
  }
  const Index tokens = std::ssize(listed);
  for (Index t = 0; t < tokens; ++t) std::swap(listed[t], listed[between(0, t)]);
  const Tensor ids = integers(listed), d_out = random({tokens, kHidden});
  const Tensor d_table = empty({kWords, kHidden}, DType::f32);
  run_on_any_threads({d_table}, [&](Context& own) {
    embed_backward(own, d_out, ids, kFrozen, d_table, Write::overwrite);
  });

  Array dy = d_out, want(d_table.shape());
  for (Index t = 0; t < tokens; ++t) {
    for (Index h = 0; h < kHidden && listed[t] != kFrozen; ++h) want(listed[t], h) += dy(t, h);
  }
  EXPECT_TRUE(close(d_table, want, tolerance(0)));
  ids.data<Index>()[3] = -77;
  EXPECT_TRUE(refuses(
      [&] {
        embed_backward(context, d_out, ids, kFrozen, d_table, Write::overwrite);
        context.backend().synchronize();
      },
      "-77"));
}

TEST_P(Vocabulary, ManyBlocksOfTokensAddUpToTheirParts) {
  constexpr Index kTokens = 8200, kWords = 3, kHidden = 8;
  const Tensor input = random({kTokens, kHidden}), weight = random({kWords, kHidden});
  const Tensor targets = random_integers(kTokens, 0, kWords - 1);
  std::vector<Index> all(kTokens);
  std::iota(all.begin(), all.end(), 0);
  const Tensor scored = integers(all);
  const auto score = [&](Index piece) {
    const Tensor losses = empty({kTokens}, DType::f32), d_input = empty(input.shape());
    const Tensor d_weight = empty(weight.shape(), DType::f32);
    for (Index first = 0; first < kTokens; first += piece) {
      const auto part = [&](const Tensor& whole) { return whole.slice(0, first, piece); };
      head_cross_entropy(
          context, part(input), {weight}, {part(targets), scored.slice(0, 0, piece)}, part(losses),
          {1, part(d_input), d_weight, first == 0 ? Write::overwrite : Write::accumulate});
    }
    return std::array{losses, d_input, d_weight};
  };
  const auto at_once = score(kTokens), in_parts = score(kTokens / 10);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(close(at_once[i], in_parts[i], tolerance(0)));
}

TEST_P(Vocabulary, HeadShowsBadTargetsAndValuesThatAreNotFinite) {
  const Tensor input = random({2, 8}), weight = random({5, 8}), losses = empty({2}, DType::f32);
  const HeadGradients d{1, empty(input.shape()), empty(weight.shape(), DType::f32)};
  const auto score = [&](const std::vector<Index>& ids, const std::vector<Index>& scored) {
    head_cross_entropy(context, input, {weight}, {integers(ids), integers(scored)}, losses, d);
    context.backend().synchronize();
  };
  score({kNoTarget, kNoTarget}, {});
  for (const Tensor& out : {losses, d.input, d.weight}) {
    EXPECT_TRUE(close(out, Array(out.shape()), 0));
  }
  EXPECT_TRUE(refuses([&] { score({0, 123456789}, {0, 1}); }, "123456789"));
  fill(context, weight[3], NAN);
  score({0, kNoTarget}, {0});
  EXPECT_TRUE(std::isnan(losses.data<float>()[0]));
  EXPECT_TRUE(std::isnan(d.weight.data<float>()[0]));
}

TURNOUT_ON_EVERY_KERNEL(Vocabulary);

// The values do not matter, but every id must be 0.
void score_on_gpu(Context& gpu, Index tokens, Index scored, Index vocabulary, Index hidden) {
  Arena arena = gpu.new_arena();
  const auto zeros = [&](DType dtype, const Shape& shape) {
    const Tensor tensor = arena.allocate("test", dtype, shape);
    fill(gpu, tensor, 0);
    return tensor;
  };
  head_cross_entropy(
      gpu, zeros(DType::bf16, {tokens, hidden}), {zeros(DType::bf16, {vocabulary, hidden})},
      {zeros(DType::i64, {tokens}), zeros(DType::i64, {scored})}, zeros(DType::f32, {tokens}),
      {1, zeros(DType::bf16, {tokens, hidden}), zeros(DType::f32, {vocabulary, hidden})});
}

TEST(HeadOnGpu, AnOddVocabularyReachesTheLibraryInEveryGemm) {
  Context gpu = emulated_context("");
  emulator::take_statistics();
  score_on_gpu(gpu, 5, 3, 51, 16);
  const auto launched = emulator::take_statistics().kernels;
  EXPECT_TRUE(launched.contains("cuBLASLt"));
  EXPECT_FALSE(launched.contains("turnout::cuda::PlainGemm"));
}

TEST(HeadOnGpu, WorkspaceIsBoundedAndFollowsTheTokensAlone) {
  const auto workspace = [](Index tokens, Index scored) {
    Context gpu = nominal_gpu_context({});
    score_on_gpu(gpu, tokens, scored, 151936, 2048);
    return gpu.workspace().peak_bytes();
  };
  EXPECT_EQ(workspace(3000, 0), workspace(3000, 3000));
  EXPECT_LE(workspace(2560, 1), workspace(2561, 1));
  EXPECT_LT(workspace(100000, 100000), Index{1600} << 20);
}

}  // namespace
}  // namespace turnout::testing
