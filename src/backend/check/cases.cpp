#include "backend/check/cases.h"

#include "core/random.h"

namespace turnout::check {
namespace {

// Cuts a width down to about `base`, a multiple of 64, and keeps its remainder by 64.
Index cut_down(Index width, Index base) { return std::min(width, base + width % 64); }

}  // namespace

Sizes Sizes::small(const KernelUse& use) {
  Sizes sizes{use, false, 37, cut_down(use.hidden, 576)};
  sizes.expert_width = cut_down(use.expert_width, 192);
  sizes.vocabulary = cut_down(use.vocabulary, 4160);
  sizes.kv_heads = use.heads == use.kv_heads ? std::min<Index>(use.heads, 2) : 1;
  sizes.heads = std::min<Index>(use.heads, 2);
  return sizes;
}

Sizes Sizes::real(const KernelUse& use, Index tokens) { return {use, true, tokens, use.hidden}; }

std::vector<Case> cases_for(const KernelUse& use) {
  Cases cases;
  add_rowwise_cases(use, cases);
  add_gemm_cases(use, cases);
  add_expert_cases(use, cases);
  add_quantized_cases(use, cases);
  if (use.decodes) add_decoding_cases(use, cases);
  add_vocabulary_cases(use, cases);
  if (use.heads > 0) add_attention_cases(use, cases);
  add_recurrence_cases(use, cases);
  if (use.experts > 0) add_routing_cases(use, cases);
  return std::move(cases.all);
}

std::vector<Index> draw_integers(Index count, Index limit) {
  const CounterRng random(0, limit, "kernel check");
  std::vector<Index> values(count);
  for (Index i = 0; i < count; ++i) values[i] = static_cast<Index>(random.bits(i) % limit);
  return values;
}

}  // namespace turnout::check
