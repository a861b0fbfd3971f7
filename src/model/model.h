#pragma once

#include <memory>
#include "model/spec.h"
#include "nn/module.h"

namespace turnout {

/// A pass in flight, with all that its modules have saved. The executor owns it, and may have
/// several.
class PassState {
 public:
  explicit PassState(const Pass& of_pass) : pass(of_pass) {}

  Pass pass;

 private:
  friend class Model;

  std::map<const Module*, SavedState> saved_;
  std::map<Index, Tensor> block_inputs_;  // By layer, under activation checkpointing.
  /// Deferred weight gradients and recomputed blocks that still need the transient arena.
  Index transient_users_ = 0;
};

/// The decoder that a spec describes, as a list of modules:
///   embedding, each block's residual branches, LM head,
///   and then for each depth of multi-token prediction: projection, block, LM head
class Model {
 public:
  /// Declares every parameter, and freezes those that the spec does not train.
  Model(Parameters& parameters, const ModelSpec& spec);

  /// Its nodes. What follows from the layout is left for the caller to fill in.
  const ModelGraph& graph() const { return graph_; }
  /// Those that `Pass::rotary_tables` must have tables for, in order.
  const std::vector<RopeSpec>& ropes() const { return ropes_; }
  /// By layer, the tensors of its KV cache.
  std::vector<std::vector<CachedTensor>> cached(const CacheSize& size) const;

  /// At a pipeline's send and receive it only makes room for the residual stream.
  void run(const Action& action, PassState& state) const;
  /// See Module.
  double flops(const Action& action, Index seq_len, double saved_share = 1) const;
  Index sent_bytes(const Action& action, const TokenLoad& load, Index ranks, DType precision) const;
  double context_bytes(const Action& action, Index ranks, DType precision) const;

 private:
  // A node's module, and its place in that module and in its block.
  struct Place {
    const Module* module;
    bool is_first, is_last, starts_block;
  };

  template <class Kind, class... Args>
  Kind& add(Args&&... args);
  void add_block(const ModuleScope& root, const ModelSpec& spec, Index index);
  void add_mtp_layers(const ModuleScope& root, const ModelSpec& spec, WeightId embedding,
                      WeightId head);
  void index_nodes(const ModelSpec& spec);
  static void release_transients(const Action& action, const Place& place, PassState& state);

  Index hidden_, layers_;
  bool is_frozen_;
  std::vector<RopeSpec> ropes_;
  std::vector<std::unique_ptr<Module>> modules_;
  std::map<NodeId, Place> places_;
  ModelGraph graph_;
};

}  // namespace turnout
