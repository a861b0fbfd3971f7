#pragma once

#include <span>

#include "ops/routing.h"

// The steps of the router, which routing.cpp puts together.

namespace turnout::cpu {

/// One token's logits and scores, each [experts]. The logits include any noise.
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
  /// Writes the experts with the top_k scores, ignoring the bias, the groups and sampling.
  void select_plainly(const TokenScores& row, int worker, Index* selected) const;

 private:
  Index list_candidates(const float* keys, int worker) const;
  void sample(Index token, const float* scores, std::span<const Index> candidates,
              Index* selected) const;

  const RoutingOptions& options_;
  const RoutingInputs& inputs_;
  Index experts_;
  CounterRng random_;
  /// Scratch, with a row for each worker.
  Tensor keys_, best_, group_scores_, candidates_, best_ids_;
};

/// Sets the routes past each expert's capacity to -1 in `chosen`, and returns how many there were.
/// `weights` must hold the routes' scores.
Index drop_routes(Context& context, const RoutingOptions& options, const RoutingRng& rng,
                  Index capacity, const Tensor& counts, const Routing& routing);

/// Fills `aux_gradient` with experts · f / tokens, where f is an expert's share of the routes in
/// i64 `counted` [tokens, top_k].
void fill_aux_gradient(const RoutingOptions& options, const RoutingInputs& inputs,
                       const Tensor& counted, const Tensor& aux_gradient);

/// Counts the rows of `selected` that are not padding.
Index count_real_tokens(const Tensor& selected);

}  // namespace turnout::cpu
