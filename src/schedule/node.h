#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <string_view>
#include "core/integers.h"

namespace turnout {

/// FSDP gathers weights into this many buffers, and has as many for each kind of gradient. Nodes
/// that follow each other use different ones, so a transfer has a whole layer to overlap with.
constexpr int kFsdpBuffers = 4;

/// What schedules need to know about a kind of node. Each is a constant beside the code that
/// computes the node, and the scheduler knows no kinds but the pipeline's own two.
struct NodeType {
  enum class Position : std::uint8_t { first_stage, block, last_stage, stage_boundary };
  /// An action's part in the all-to-all of an expert-parallel layer.
  struct AllToAll {
    bool waits = false;          // It reads what its micro-batch's last all-to-all brought.
    bool starts = false;         // It ends by starting one.
    bool feeds_experts = false;  // What it starts goes to the experts, and not back from them.
  };

  std::string_view name;
  Position position = Position::block;
  bool reads_weights_forward = false;
  bool reads_weights_backward = false;
  /// Its matrices' gradients have a `backward_weights` action, which a schedule may delay.
  bool defers_weight_gradient = false;
  /// Its `backward_input` action writes some parameter's gradient, such as a norm's.
  bool writes_gradients_with_input = false;
  /// Under activation checkpointing, it runs forward again before its block's backward pass.
  bool is_recomputed = false;
  AllToAll forward{}, backward{};
  /// Its all-to-all carries only token counts, so it is too short to overlap with anything.
  bool sends_only_counts = false;
  bool is_compute_bound = false;
  int fsdp_buffer = 0;
};

/// Receives the residual stream from the previous pipeline stage, and sends its gradient back.
inline constexpr NodeType kPipelineReceive{.name = "receive",
                                           .position = NodeType::Position::stage_boundary};
/// Sends the residual stream to the next pipeline stage, and receives its gradient.
inline constexpr NodeType kPipelineSend{.name = "send",
                                        .position = NodeType::Position::stage_boundary};

/// One node of a model: the unit that schedules order.
struct NodeId {
  const NodeType* type = nullptr;
  Index layer = 0;  // The block's index, or outside blocks the depth of multi-token prediction.

  bool is(const NodeType& kind) const { return type == &kind; }
  bool is_in_block() const { return type->position == NodeType::Position::block; }
  bool operator==(const NodeId&) const = default;
  /// For use as a key. The order of one layer's nodes means nothing.
  std::strong_ordering operator<=>(const NodeId& other) const {
    return layer != other.layer ? layer <=> other.layer
                                : std::compare_three_way{}(type, other.type);
  }
};

}  // namespace turnout
