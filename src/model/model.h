#pragma once

#include "model/feed_forward.h"
#include "model/self_attention.h"

namespace turnout {

enum class Purpose : std::uint8_t { train, score, generate };

/// All that belongs to one micro-batch in flight. The caller owns it, and may have several.
struct PassState {
  struct Block {
    SelfAttention::State attention;
    FeedForward::State feed_forward;
  };

  /// With no backward pass to come, `pass.saved` may be the transient arena.
  Pass pass;
  Purpose purpose;
  Arena& lasting;  // For the stream and the results.

  // Results.
  Tensor token_losses{};   // f32 [tokens]. When training, the head's backward action writes them.
  Tensor router_losses{};  // f32 [layers, kRouterLosses]
  Tensor last_logits{};    // f32 [1, vocabulary], when generating

  std::vector<Block> blocks{};
  BranchNorm::Saved head_input{};
  Index deferred_gradients = 0;  // backward_weights actions that are due.
};

/// A decoder-only transformer as a list of nodes. It holds no tensor and no state of a pass.
class Model {
 public:
  Model(Parameters& parameters, const ModelConfig& config);

  void run(const Action& action, PassState& state) const;

 private:
  struct Block {
    SelfAttention attention;
    FeedForward feed_forward;
  };

  void run_embedding(Phase phase, PassState& state) const;
  void run_block(const Action& action, PassState& state) const;
  void run_head(Phase phase, PassState& state) const;

  Index padding_token_;
  WeightId embedding_;
  std::vector<Block> blocks_;
  BranchNorm final_norm_;
  WeightId head_;
};

}  // namespace turnout
