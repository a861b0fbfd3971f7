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
    Tensor input;  // A copy of the stream, if the block will be recomputed.
  };

  /// With no backward pass to come, `pass.saved` may be the transient arena.
  Pass pass;
  Purpose purpose;
  Arena& lasting;  // For the stream and the results.

  // Results, with each MoE block's GateReport.
  Tensor token_losses{};  // f32 [tokens]. When training, the head's backward action writes them.

  Tensor last_logits{};  // f32 [1, vocabulary], when generating

  std::vector<Block> blocks{};
  BranchNorm::Saved head_input{};
  /// Late weight gradients and recomputed blocks that still need the transient arena.
  Index transient_users = 0;
};

/// A decoder-only transformer as a list of nodes. It holds no tensor and no state of a pass.
class Model {
 public:
  Model(Parameters& parameters, const ModelConfig& config);

  void run(const Action& action, PassState& state) const;
  /// `counts` is i64 [layers, experts]: a whole step's routes.
  void update_router_biases(Context& context, const Parameters& parameters, const Tensor& counts,
                            float rate) const;

 private:
  struct Block {
    SelfAttention attention;
    FeedForward feed_forward;
  };

  void run_embedding(Phase phase, PassState& state) const;
  void run_block(const Action& action, PassState& state) const;

  void run_head(Phase phase, PassState& state) const;

  Index padding_token_, experts_;
  WeightId embedding_;
  std::vector<Block> blocks_;
  BranchNorm final_norm_;
  WeightId head_;
};

}  // namespace turnout
