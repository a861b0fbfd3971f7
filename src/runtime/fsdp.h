#pragma once

#include <set>

#include "comm/communicator.h"
#include "nn/parameters.h"

namespace turnout {

/// Moves weights and gradients between the three parts of a Placement.
///
///   gather   stored → used    before each use of a split weight
///   scatter  used → stored    after each write of its gradient, summing over its shard_count
///   reduce   stored → owned   once a step, summing over the replicas
///   publish  owned → stored   after the update
class Fsdp {
 public:
  enum Use : std::uint8_t { kValues, kEarlyGradients, kLateGradients, kReductions, kUses };
  using LaneBytes = std::array<Index, kLanes * kUses>;

  Fsdp(Context& context, Communicator& comm, Parameters& parameters, const Mesh& mesh,
       const LaneBytes& reserved);

  /// The other ranks that weights or gradients go to or come from.
  std::vector<Index> peers() const;

  void gather(NodeId site);
  /// Before an action: waits for its weights, and lends it room for split ones' gradients.
  void lend(const Action& action);
  /// After it.
  void scatter(const Action& action);
  void reduce(NodeId site);
  /// After a step's last action. The owned gradients are then whole.
  void finish_gradients();
  enum class Which : std::uint8_t { all, unfrozen };
  void publish(Which which);

  LaneBytes peak_bytes() const;
  void poison();

 private:
  struct Sum {
    Tensor target;
    Tensor terms;  // [count, elements]
    Write first_write;
  };

  // A buffer with one exchange in flight, and the sums that wait for it.
  struct Lane {
    Arena arena;
    std::vector<Sum> sums{};
    Pending pending{};
  };

  Lane& lane(Node node, Use use) { return lanes_[lane_of(node) * kUses + use]; }
  Lane& gradient_lane(const Action& action);
  std::vector<Weight*> split_gradients_of(const Action& action);
  /// Waits, adds up, and frees the buffer.
  void settle(Lane& lane);
  void sum_tied_gradients();
  /// For the other ranks' slices of these weights, if those are strided and must be packed.
  Tensor staging_for(std::span<Weight* const> weights, Arena& arena, bool of_gradients) const;
  /// Nobody, where there are only shapes.
  std::vector<Index> shard_group_of(const Parameter& parameter) const;
  std::vector<Index> other_replicas_of(const Parameter& parameter) const;
  Index counterpart(const Parameter& on_other_stage) const;

  Context& context_;
  Communicator& comm_;
  Parameters& parameters_;
  Mesh mesh_;
  Index rank_;
  std::vector<Lane> lanes_;
  std::set<const Parameter*> scattered_;  // In this step.
};

}  // namespace turnout
