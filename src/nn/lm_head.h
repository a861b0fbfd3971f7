#pragma once

#include <optional>
#include "nn/rms_norm.h"
#include "nn/token_rows.h"

namespace turnout {

/// It cannot defer its weight gradient, because that would mean keeping the logits.
inline constexpr NodeType kLmHeadNode{.name = "head",
                                      .position = NodeType::Position::last_stage,
                                      .reads_weights_forward = true,
                                      .reads_weights_backward = true,
                                      .writes_gradients_with_input = true,
                                      .is_compute_bound = true};

/// The final norm and the LM head, fused with the cross-entropy:
///   logits [tokens, vocabulary] = scale · norm(residual) · weightᵀ, with any soft cap
/// In training, the backward action computes the logits, the losses and both gradients together, a
/// block of tokens at a time. If the tokens' weights depend on their losses, the forward action
/// computes those as well.
class LmHead final : public Module {
 public:
  struct Options {
    Index depth;     // Of multi-token prediction; 0 for the model's own head.
    bool feeds_mtp;  // The next depth reads this head's normed input.
    float logit_scale, soft_cap;
    Index weight_elements;
  };

  LmHead(RmsNorm norm, WeightId weight, const Options& options)
      : norm_(norm), weight_(weight), options_(options) {}

  void train_rows(const TokenRows& rows) { trained_rows_ = rows; }

  std::vector<NodeId> nodes() const override { return {{&kLmHeadNode, options_.depth}}; }
  void run(const Action& action, const Pass& pass, SavedState& saved) const override;
  double flops(const Action& action, const FlopInputs& inputs) const override;

 private:
  struct State {
    RmsNorm::Saved input;
    Tensor losses;  // Of the whole micro-batch, with any padding for context parallelism.
  };

  Head head(const Pass& pass) const {
    return {pass.parameters.value(weight_), options_.logit_scale, options_.soft_cap};
  }
  const Targets& targets_in(const MicroBatch& batch) const;
  State forward(const Pass& pass) const;
  Tensor last_logits(const Pass& pass, const Tensor& hidden) const;
  void backward(const Pass& pass, const State& state) const;

  RmsNorm norm_;
  WeightId weight_;
  Options options_;
  std::optional<TokenRows> trained_rows_;
};

}  // namespace turnout
