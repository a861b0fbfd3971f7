#pragma once

#include <span>

#include "ops/routing.h"

// The steps of a gate, which routing.cpp puts together.

namespace turnout::cpu {

/// One token's row of each. The logits include any noise.
struct TokenScores {
  float *logits, *scores;
};

/// Picks a token's experts.
class Selector {
 public:
  /// Takes its scratch from the workspace.
  Selector(Context& context, const RoutingOptions& options, const RoutingInputs& inputs);

  /// Writes top_k distinct experts, whatever the scores are.
  void select(Index token, const TokenScores& row, int worker, Index* selected) const;
  /// The top_k scores, with no bias, groups or sampling.
  void select_plainly(const TokenScores& row, int worker, Index* selected) const;

 private:
  Index list_candidates(const float* keys, int worker) const;
  void sample(Index token, const float* scores, std::span<const Index> candidates,
              Index* selected) const;

  const RoutingOptions& options_;
  const RoutingInputs& inputs_;
  Index experts_;
  CounterRng random_;
  Tensor keys_, best_, group_scores_, candidates_, best_ids_;  // A row for each worker.
};

/// Sets the routes past each expert's capacity to -1 in `chosen`, and returns how many there were.
/// `weights` must hold the routes' scores.
Index drop_routes(Context& context, const RoutingOptions& options, const RoutingRng& draws,
                  Index capacity, const Tensor& counts, const Routing& routing);

/// Fills `aux_gradient` from the i64 [tokens, top_k] routes that the loss counts.
void fill_pressure(const RoutingOptions& options, const RoutingInputs& inputs,
                   const Tensor& counted, const Tensor& aux_gradient);

/// Tokens that are not padding, among these rows of `selected`.
Index count_real_tokens(const Tensor& selected);

}  // namespace turnout::cpu
