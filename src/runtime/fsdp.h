#pragma once

#include <map>
#include <set>

#include "comm/communicator.h"
#include "nn/parameters.h"

namespace turnout {

/// FSDP (ZeRO-3) and the distributed optimiser (ZeRO-1): moves weights and gradients between the
/// three parts of a Placement. Each reduce-scatter adds its terms in a fixed order.
///
///   all_gather               stored -> used    before each use of a sharded weight
///   reduce_scatter_shards    used -> stored    after each write of its gradient
///   reduce_scatter_replicas  stored -> owned   once a step
///   all_gather_updated       owned -> stored   after the optimiser step, and during the next pass
///
/// It serves the parameters that are in its context's memory.
class Fsdp {
 public:
  enum Use : std::uint8_t { kValues, kEarlyGradients, kLateGradients, kReductions, kUses };
  using BufferBytes = std::array<Index, kFsdpBuffers * kUses>;

  Fsdp(Context& context, Communicator& comm, Parameters& parameters, const Mesh& mesh,
       const BufferBytes& reserved);

  /// The other ranks that weights or gradients go to or come from.
  std::vector<Index> peers() const;

  void all_gather(NodeId node);
  /// Before an action: waits for its weights, and gives it buffers for sharded ones' gradients.
  void prepare(const Action& action);
  /// After an action: sends the gradients that it wrote to the ranks that store their shards.
  void reduce_scatter_shards(const Action& action);
  void reduce_scatter_replicas(NodeId node);
  /// Call it after a step's last action. The owned gradients are then complete.
  void finish_gradients();
  enum class Which : std::uint8_t { all, unfrozen };
  /// For the unfrozen weights it only starts, with an exchange for each node. `all_gather` and
  /// `prepare` wait for their own node's.
  void all_gather_updated(Which which);
  /// The bytes that this rank sends in that, for the unfrozen weights.
  Index updated_bytes() const;
  /// Waits until the node's stored weights are up to date.
  void await_updated(NodeId node);
  void await_updated();

  BufferBytes peak_bytes() const;
  void poison();

 private:
  struct Sum {
    Tensor target;
    Tensor terms;  // [count, elements]
    Write first_write;
  };

  // A buffer with one exchange in flight, and the sums that wait for it.
  struct Buffer {
    Arena arena;
    std::vector<Sum> sums{};
    Pending pending{};
  };

  /// One rank has nothing to move, and looking at each weight would keep its other threads idle.
  bool is_alone() const { return mesh_.ranks() == 1; }
  bool serves(const Parameter& parameter) const { return parameter.backend == &context_.backend(); }
  bool serves(const Weight& weight) const { return serves(*weight.parts.front()); }
  Buffer& buffer_for(NodeId node, Use use) {
    return buffers_[node.type->fsdp_buffer * kUses + use];
  }
  Buffer& gradient_buffer(const Action& action);
  std::vector<Weight*> sharded_gradients_of(const Action& action);
  /// Waits for its exchange, adds up what arrived, and frees the buffer.
  void drain(Buffer& buffer);
  void sum_tied_gradients();
  bool shares(const Parameter& parameter, Which which) const;
  Exchange tied_weights(Which which) const;
  void await_tied_weights(NodeId node);
  /// In the order in which a forward pass needs them.
  std::vector<std::pair<NodeId, Exchange>> replicated_weights(Which which) const;
  /// Room in which to pack these weights' shards, if they are strided. NCCL sends only whole runs.
  Tensor staging_for(std::span<Weight* const> weights, Arena& arena, bool of_gradients) const;
  /// These two are empty in a dry run, which sends nothing.
  std::vector<Index> shard_group_of(const Parameter& parameter) const;
  std::vector<Index> other_replicas_of(const Parameter& parameter) const;
  Index counterpart(const Parameter& on_other_stage) const;

  Context& context_;
  Communicator& comm_;
  Parameters& parameters_;
  Mesh mesh_;
  Index rank_;
  std::vector<Buffer> buffers_;
  std::set<const Parameter*> scattered_;  // Those whose stored gradient this step has written.
  Pending tied_weights_;
  std::map<NodeId, Pending> updated_weights_;
};

}  // namespace turnout
