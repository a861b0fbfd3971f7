#pragma once

#include "nn/mixers/attention_core.h"
#include "nn/moe/feed_forward.h"
#include "nn/mtp_projection.h"
#include "nn/token_rows.h"

namespace turnout {

/// All that belongs to one pass in flight. The caller owns it, and may have several.
struct PassState {
  struct Block {
    SelfAttention::State attention;
    FeedForward::State feed_forward;
    Tensor input;  // A copy of the stream, if the block will be recomputed.
  };

  struct Head {
    MtpProjection::State merge;  // That led to it.
    RmsNorm::Saved input;
    Tensor token_losses;  // f32 [tokens]. When training, the backward action writes them.
  };

  /// With no backward pass to come, `pass.saved` may be the transient arena.
  Pass pass;
  Arena& lasting;  // For the stream and the results.

  // Those that this pass has reached: blocks by layer, and heads by depth. Each MoE block has a
  // RoutingReport.
  std::map<Index, Block> blocks{};
  std::map<Index, Head> heads{};
  Tensor last_logits{};  // f32 [1, vocabulary], when generating

  /// Late weight gradients and recomputed blocks that still need the transient arena.
  Index transient_users = 0;
};

/// A decoder-only transformer as a list of nodes. It holds no tensor and no state of a pass.
class Model {
 public:
  Model(Parameters& parameters, const ModelConfig& config);

  /// For `enter` and `leave`, the caller moves the stream.
  void run(const Action& action, PassState& state) const;
  /// `counts` is i64 [blocks, experts]: a whole step's routes.
  void update_router_biases(Context& context, const Parameters& parameters, const Tensor& counts,
                            float rate) const;

 private:
  struct Block {
    SelfAttention attention;
    FeedForward feed_forward;
  };

  void add_block(Parameters& parameters, const ModelConfig& config);
  void add_token_rows(Parameters& parameters, const ModelConfig& config);
  void add_prediction_layers(Parameters& parameters, const ModelConfig& config);

  void run_embedding(Phase phase, const Pass& pass) const;
  void run_block(const Action& action, PassState& state) const;
  void run_merge(const Action& action, PassState& state) const;
  void run_head(const Action& action, PassState& state) const;

  Index hidden_, padding_token_, experts_;
  float embedding_scale_, logit_scale_;
  WeightId embedding_;
  std::vector<Block> blocks_;
  std::vector<RmsNorm> final_norms_;   // By depth.
  std::vector<MtpProjection> merges_;  // From depth 1.
  WeightId head_;
  std::optional<TokenRows> embedding_rows_, head_rows_;
};

}  // namespace turnout
