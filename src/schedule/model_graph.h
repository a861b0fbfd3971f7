#pragma once

#include <set>
#include "schedule/pipeline.h"

namespace turnout {

/// Activation checkpointing. Neither choice changes a bit of the results.
struct Remat {
  /// The experts keep their pre-activations for this multiple of a balanced load.
  double save_factor = 2;
  bool layers = false;  // Each block keeps only its input.

  bool operator==(const Remat&) const = default;
};

/// A model's nodes, with as much of their layout as schedules depend on.
struct ModelGraph {
  std::vector<NodeId> nodes{};      // In forward order, from the embedding to the LM head.
  std::vector<NodeId> mtp_nodes{};  // They follow those, and run only in training.
  Pipeline pipeline{};
  Remat remat{};
  std::set<Index> expert_parallel_layers{};
  std::set<Index> host_layers{};  // Those whose routed experts are on the host, beside a GPU.
  std::set<NodeId> sharded{};     // Nodes with a weight that FSDP must all-gather.
  std::set<NodeId> replicated{};  // Nodes with a gradient that replicas must sum.

  /// One part of the pipeline, for micro-batch 0.
  Schedule forward_actions(Index part) const;
  /// The way back through that part, with each weight gradient right after its input gradient.
  Schedule backward_actions(Index part) const;
  /// Whether the action ends by starting a transfer of activations or of their gradients.
  bool starts_transfer(const Action& action) const;
  /// Whether the host will need the action's results next, for a layer's experts.
  bool feeds_host(const Action& action) const;
};

}  // namespace turnout
