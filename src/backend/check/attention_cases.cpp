#include "backend/check/cases.h"
#include "ops/attention.h"
#include "ops/attention_sinks.h"

namespace turnout::check {
namespace {

enum class Sight : std::uint8_t { causal, window, cached };

// At the small sizes, one document is longer than a tile of 128 tokens, and one has a single token.
// From 256 tokens on, the backward pass splits a group of heads between blocks, so the causal case
// has more than that and the windowed case fewer.
std::vector<Index> document_offsets(const Sizes& sizes, Sight sight) {
  constexpr Index kRealLength = 4096;
  if (sight == Sight::cached) return {0, 3};
  if (!sizes.is_real && sight == Sight::window) return {0, 1, 140, 161};
  if (!sizes.is_real) return {0, 1, 140, 200, 261};
  std::vector<Index> offsets{0};
  while (offsets.back() < sizes.tokens) {
    offsets.push_back(std::min(offsets.back() + kRealLength, sizes.tokens));
  }
  return offsets;
}

struct AttentionCall {
  AttentionCall(Trial& trial, const Sizes& sizes, Sight sight) {
    const std::vector<Index> offsets = document_offsets(sizes, sight);
    const Index tokens = offsets.back(), reach = sizes.is_real ? 1024 : 70;
    const Index cached = sight == Sight::cached ? 2 * reach : 0;
    const Index window = sight == Sight::window ? reach : 0;
    Index longest = 0;
    for (std::size_t i = 1; i < offsets.size(); ++i) {
      const Index length = offsets[i] - offsets[i - 1];
      longest = std::max(longest, length);
      for (Index seen = cached + 1; seen <= cached + length; ++seen) {
        scores += sizes.heads * (window > 0 ? std::min(seen, window) : seen);
      }
    }
    // Each token has a head more than is used, as when queries, keys and values share its row.
    const auto heads = [&](Index rows, Index count, Index width) {
      const Index spare = sizes.is_real ? 0 : 1;
      return trial.input(sizes.precision, {rows, count + spare, width}).slice(1, spare, count);
    };
    slack = {3, cached + longest + sizes.head_dim};
    attention = {
        .queries = heads(tokens, sizes.heads, sizes.head_dim),
        .keys = heads(cached + tokens, sizes.kv_heads, sizes.head_dim),
        .values = heads(cached + tokens, sizes.kv_heads, sizes.value_dim),
        .documents = {trial.integers(offsets), longest},
        .out = trial.output("out", sizes.precision, {tokens, sizes.heads, sizes.value_dim}, slack),
        .log_sum_exp =
            trial.output("log_sum_exp", DType::f32, {sizes.heads, tokens}, {1, slack.depth}),
        .scale = spread_for_depth(sizes.head_dim).deviation,
        .window = window};
  }

  Attention attention{};
  Slack slack;
  Index scores = 0;  // The number of unmasked query-key pairs.
};

void attention_forward_case(Trial& trial, const Sizes& sizes, Sight sight) {
  const AttentionCall call(trial, sizes, sight);
  trial.run([&] { attention_forward(trial.context(), call.attention); },
            {gemm_flops(call.scores, 1, sizes.head_dim + sizes.value_dim)});
}

void attention_backward_case(Trial& trial, const Sizes& sizes, Sight sight) {
  const AttentionCall call(trial, sizes, sight);
  const Attention& attention = call.attention;
  const Tensor d_out = trial.input(sizes.precision, attention.out.shape());
  const auto like = [&](std::string_view name, const Tensor& heads) {
    return trial.output(name, sizes.precision, heads.shape(), {4, call.slack.depth});
  };
  const AttentionHeads gradients{like("d_queries", attention.queries),
                                 like("d_keys", attention.keys),
                                 like("d_values", attention.values)};
  attention_forward(trial.context(), attention);
  // Five GEMMs, one of which recomputes the scores, as FlashAttention counts them.
  trial.run([&] { attention_backward(trial.context(), attention, d_out, gradients); },
            {gemm_flops(call.scores, 1, 3 * sizes.head_dim + 2 * sizes.value_dim)});
}

void sinks_case(Trial& trial, const Sizes& sizes, bool is_backward) {
  const Shape heads{sizes.tokens, sizes.heads, sizes.value_dim}, by_head{sizes.heads, sizes.tokens};
  const Tensor sinks = trial.input(DType::f32, {sizes.heads});
  Attention attention{};
  if (!is_backward) {
    attention.out = trial.output("out", sizes.precision, heads, {1}, Write::accumulate);
    attention.log_sum_exp = trial.output("log_sum_exp", DType::f32, by_head, {}, Write::accumulate);
    return trial.run([&] { add_sinks(trial.context(), attention, sinks); });
  }
  attention.out = trial.input(sizes.precision, heads);
  attention.log_sum_exp = trial.input(DType::f32, by_head, {0.5F, 2});
  const Tensor d_out = trial.input(sizes.precision, heads);
  const Tensor terms =
      trial.output("terms", DType::f32, {sizes.tokens, sizes.heads}, {0, sizes.value_dim});
  trial.run([&] { sink_gradient_terms(trial.context(), attention, sinks, d_out, terms); });
}

}  // namespace

void add_attention_cases(const KernelUse& use, Cases& cases) {
  cases.add("attention_forward", attention_forward_case, Sight::causal);
  cases.add("attention_forward.window", attention_forward_case, Sight::window);
  cases.add("attention_forward.cached", attention_forward_case, Sight::cached);
  if (use.has_sinks) cases.add("add_sinks", sinks_case, false);
  if (!use.trains) return;
  if (use.has_sinks) cases.add("sink_gradient_terms", sinks_case, true);
  cases.add("attention_backward", attention_backward_case, Sight::causal);
  cases.add("attention_backward.window", attention_backward_case, Sight::window);
}

}  // namespace turnout::check
