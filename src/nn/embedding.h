#pragma once

#include <optional>
#include "nn/module.h"
#include "nn/token_rows.h"

namespace turnout {

inline constexpr NodeType kEmbeddingNode{.name = "embed",
                                         .position = NodeType::Position::first_stage,
                                         .reads_weights_forward = true,
                                         .defers_weight_gradient = true};

/// Starts the residual stream: residual[t] = scale · table[tokens[t]].
class Embedding final : public Module {
 public:
  /// The row of `padding_token` gets no gradient, as in PyTorch.
  Embedding(WeightId table, float scale, Index padding_token)
      : table_(table), scale_(scale), padding_token_(padding_token) {}

  void train_rows(const TokenRows& rows) { trained_rows_ = rows; }

  std::vector<NodeId> nodes() const override { return {{&kEmbeddingNode}}; }
  void run(const Action& action, const Pass& pass, SavedState& saved) const override;
  double flops(const Action& /*action*/, const FlopInputs& /*inputs*/) const override { return 0; }

 private:
  WeightId table_;
  float scale_;
  Index padding_token_;
  std::optional<TokenRows> trained_rows_;
};

}  // namespace turnout
