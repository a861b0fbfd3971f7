#pragma once

#include "ops/experts.h"

namespace turnout {

/// Each token's experts and their weights. In a dense layer both are absent.
struct Routes {
  Tensor chosen{};   // i64 [tokens, top_k]
  Tensor weights{};  // f32 [tokens, top_k]
};

/// Tokens that have reached this rank's experts.
struct DispatchedTokens {
  Tensor input{};
  Routes routes{};
  Index rows = 0;           // A bound on the routes that are not -1.
  Index balanced_rows = 0;  // The routes that balanced routing would bring.
  Tensor indices{};         // As MicroBatch::token_indices. Only experts with dropout need them.

  /// For a layer that is not expert-parallel, whose tokens stay on their rank.
  static DispatchedTokens local(const Tensor& input, const Routes& routes,
                                const Tensor& indices = {});
};

/// Sorts routes by expert, and makes room in `saved` for the pre-activations of `save_factor` times
/// as many rows as balanced routing would bring.
ExpertBatch sort_by_expert(Context& context, Arena& saved, const DispatchedTokens& tokens,
                           Index experts, Index width, double save_factor, Activation activation);

}  // namespace turnout
