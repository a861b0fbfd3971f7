#pragma once

#include "comm/communicator.h"
#include "model/spec.h"
#include "nn/moe/expert_copies.h"

namespace turnout {

/// Lends busy experts to idle ranks for one training step. A copy's weights travel before the
/// layer's first forward action, and frozen ones only if the holder lacks them. Its gradient
/// adds up over the micro-batches, and joins the owner's after the last, in the order of the
/// holders. FSDP and the optimiser then see only what they would without copies.
///
/// Within a step, the Weight of each per-expert tensor is longer by the rank's copies, so modules
/// need no case for them. All ranks of a group start these exchanges at the same action and wait at
/// once, which meets DeviceLink's rule.
class ExpertSharing {
 public:
  struct Options {
    Index copies;  // The room on each rank, in each layer.
    Index cost;    // Of one copy, in routes.
    DType precision;
  };

  /// The parameters must be placed, and not yet allocated, since the room is at their ends.
  ExpertSharing(Context& context, Context& host_context, Communicator& comm, Parameters& parameters,
                const MoeSpec& moe, const Layout& layout, const Options& options);
  /// Call it once the parameters are allocated, with their arenas.
  void allocate(Arena& state, Arena& host_state);

  /// Null if there is no room for any.
  ExpertCopies* copies() { return copies_.layers().empty() ? nullptr : &copies_; }
  /// How many copies of a layer's experts the last step used, in one expert-parallel group.
  Index count(Index layer) const;
  /// Whether the weights travel from or to a GPU's memory.
  bool uses_device_link() const;

  /// `counts` is [blocks, experts]: the routes of the step before.
  void begin_step(std::span<const Index> counts, Index microbatches);
  /// These go between an action and FSDP's work for it. Outside a step they do nothing.
  void before(const Action& action);
  void after(const Action& action);
  void end_step();

 private:
  // One per-expert tensor: a matrix, a bias, an adapter's factor, or codes or scales.
  struct Stack {
    Weight* weight;
    // [own experts + room, ...]. Under FSDP, whose buffers last only an action, just [room, ...].
    // A quantised matrix has neither, and a frozen weight has no gradients.
    Tensor values{}, gradients{};
    // For codes that may be in a mapped file: their part, and all its addresses.
    QuantizedPart* mapped = nullptr;
    Tensor addresses{};
  };

  // A layer of this rank's stage.
  struct Room {
    const ExpertCopies::Layer* layer;
    Context* context;
    Index own;
    std::vector<Stack> stacks{};
    Index held = 0;
    /// The last plan that had copies. Their frozen weights are still in their holders' slots.
    std::vector<ExpertCopy> resident{};

    Tensor slots_of(const Tensor& all) const {
      return all.slice(0, all.size(0) - layer->split.copies, layer->split.copies);
    }
  };

  void allocate(Room& room, Stack& stack, Arena& arena);
  static void hold(Room& room, Index copies);
  Room* room_for(const Action& action);
  void shift_frozen_weights(const Room& room) const;
  void send_weights(Room& room);
  void return_gradients(const Room& room);

  Context& context_;
  Communicator& comm_;
  Parameters& parameters_;
  RoutingOptions routing_;
  DType precision_;
  std::vector<Index> group_;
  Index position_;
  ExpertCopies copies_;
  std::map<Index, Room> rooms_;  // By layer.
  Index microbatches_ = 0;       // 0 outside a step.
};

}  // namespace turnout
