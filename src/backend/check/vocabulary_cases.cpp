#include "backend/check/cases.h"
#include "ops/vocabulary.h"

namespace turnout::check {
namespace {

void embed_forward_case(Trial& trial, const Sizes& sizes) {
  const Index vocabulary = sizes.is_real ? sizes.vocabulary : 50;
  const Tensor table = trial.input(sizes.precision, {vocabulary, sizes.hidden});
  const Tensor ids = trial.integers(draw_integers(sizes.tokens, vocabulary));
  const Tensor out = trial.output("out", DType::f32, {sizes.tokens, sizes.hidden});
  trial.run([&] { embed_forward(trial.context(), table, ids, out); },
            {.bytes = static_cast<double>(out.bytes() + out.elements() * size_of(table.dtype()))});
}

// One token is frequent enough for its sum to be cut into parts.
void embed_backward_case(Trial& trial, const Sizes& sizes, Write write) {
  const Index vocabulary = sizes.is_real ? sizes.vocabulary : 50;
  const Index tokens = sizes.is_real ? sizes.tokens : 200, frozen_id = 1;
  std::vector<Index> listed = draw_integers(tokens, vocabulary);
  for (Index token = 0; token < tokens; token += sizes.is_real ? 16 : 2)
    listed[token] = vocabulary / 2;
  const Tensor ids = trial.integers(listed);
  const Tensor d_out = trial.input(DType::f32, {tokens, sizes.short_hidden});
  const Tensor d_table =
      trial.output("d_table", DType::f32, {vocabulary, sizes.short_hidden}, {0, tokens}, write);
  const Index touched =
      write == Write::overwrite ? d_table.bytes() : 2 * std::min(d_table.bytes(), d_out.bytes());
  trial.run([&] { embed_backward(trial.context(), d_out, ids, frozen_id, d_table, write); },
            {.bytes = static_cast<double>(d_out.bytes() + touched)});
}

enum class HeadOption : std::uint8_t { none, token_rows, token_weights };

// Without `write`, it computes the loss and no gradients.
void run_head(Trial& trial, const Sizes& sizes, std::optional<Write> write, HeadOption option) {
  const bool has_runs = option == HeadOption::token_rows;
  const Index tokens = sizes.is_real ? sizes.tokens : 11;
  const Index hidden = sizes.short_hidden, vocabulary = sizes.vocabulary;
  std::vector<Index> ids = draw_integers(tokens, vocabulary), scored;
  ids.back() = vocabulary - 1;
  for (Index token = 0; token < tokens; ++token) {
    if (token % 1024 == 3) ids[token] = kNoTarget;
    if (ids[token] != kNoTarget) scored.push_back(token);
  }
  const Targets targets{trial.integers(ids), trial.integers(scored)};
  const Tensor input = trial.input(sizes.precision, {tokens, hidden});
  // The logits are far apart, so that the softmax weighs as much in a gradient as the target does.
  // Any cap is low enough to matter.
  const Head head{trial.input(sizes.precision, {vocabulary, hidden}, spread_for_depth(hidden)), 4,
                  sizes.logit_soft_cap > 0 ? 2.0F : 0};
  const Tensor losses = trial.output("losses", DType::f32, {tokens}, {0, hidden});
  HeadGradients gradients{0.25F, {}, {}};
  const std::array<HeadGradients::Run, 2> runs{{{vocabulary - 3, 2}, {1, 1}}};
  if (has_runs) gradients.runs = runs;
  if (option == HeadOption::token_weights)
    gradients.token_weights = trial.input(DType::f32, {tokens});
  if (write) {
    gradients.input =
        trial.output("d_input", sizes.precision, input.shape(), {2, vocabulary + hidden});
    gradients.weight = trial.output("d_weight", DType::f32, {has_runs ? 3 : vocabulary, hidden},
                                    {1, tokens + 4 * hidden}, *write, {0.05F});
    gradients.write = *write;
  }
  trial.run([&] { head_cross_entropy(trial.context(), input, head, targets, losses, gradients); },
            {(!write     ? 1
              : has_runs ? 2
                         : 3) *
             gemm_flops(std::ssize(scored), vocabulary, hidden)});
}

void head_case(Trial& trial, const Sizes& sizes, std::optional<Write> write) {
  run_head(trial, sizes, write, HeadOption::none);
}

void head_runs_case(Trial& trial, const Sizes& sizes, Write write) {
  run_head(trial, sizes, write, HeadOption::token_rows);
}

void head_weights_case(Trial& trial, const Sizes& sizes, Write write) {
  run_head(trial, sizes, write, HeadOption::token_weights);
}

}  // namespace

void add_vocabulary_cases(const KernelUse& use, Cases& cases) {
  cases.add("embed_forward", embed_forward_case);
  cases.add("head_cross_entropy.loss_alone", head_case, std::nullopt);
  if (!use.trains) return;
  cases.add_both_writes("embed_backward", embed_backward_case);
  cases.add_both_writes("head_cross_entropy", head_case);
  cases.add_both_writes("head_cross_entropy.token_rows", head_runs_case);
  cases.add("head_cross_entropy.token_weights", head_weights_case, Write::overwrite);
}

}  // namespace turnout::check
