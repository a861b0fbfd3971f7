#pragma once

#include <any>
#include "nn/pass.h"
#include "nn/rope.h"

namespace turnout {

/// Where a module is being built: what it declares its parameters to, and under which name.
struct ModuleScope {
  Parameters& parameters;
  const FinetuneSpec& finetune;
  std::vector<RopeSpec>& ropes;
  Index hidden;
  NodeId node{};
  std::string prefix{};  // Of its parameters' names, as in "model.layers.3.self_attn.".

  /// This scope, moved to another node of the same layer.
  ModuleScope at(const NodeType& type) const;
  /// An empty name changes nothing.
  ModuleScope within(std::string_view submodule) const;
  /// The spec's name is relative to `prefix`.
  WeightId declare(ParameterSpec spec) const;
  /// Returns an index into `Pass::rotary_tables`. Layers with equal RoPE share a table.
  Index declare_rope(const RopeSpec& rope) const;
};

/// What one module keeps from one action of a pass to the next, in a type that only it knows.
class SavedState {
 public:
  template <class State>
  State& as() {
    return value_.has_value() ? std::any_cast<State&>(value_) : value_.emplace<State>();
  }

 private:
  std::any value_;
};

/// What a FLOP count depends on, beyond the module.
struct FlopInputs {
  Index seq_len;
  double saved_share = 1;  // The fraction of the experts' pre-activations that is not recomputed.
  bool is_frozen = false;  // The model's own weights get no gradients, as under LoRA.
};

/// One or more consecutive nodes of a model, with the code that computes them: the embedding, a
/// residual branch, an MTP projection or an LM head. It holds no tensor and no state of a pass, so
/// several micro-batches can be in flight.
class Module {
 public:
  virtual ~Module() = default;

  /// Its nodes, in forward order.
  virtual std::vector<NodeId> nodes() const = 0;
  virtual void run(const Action& action, const Pass& pass, SavedState& saved) const = 0;
  /// For one token. Only GEMMs and attention count, and LoRA's do not.
  virtual double flops(const Action& action, const FlopInputs& inputs) const = 0;
  /// The bytes that the action's all-to-all sends to the other ranks of an expert group.
  virtual Index sent_bytes(const Action& /*action*/, const TokenLoad& /*load*/, Index /*ranks*/,
                           DType /*precision*/) const {
    return 0;
  }
  /// The bytes that the action sends to the other ranks of a context-parallel group, for each of a
  /// rank's own tokens. The action waits for them.
  virtual double context_bytes(const Action& /*action*/, Index /*ranks*/,
                               DType /*precision*/) const {
    return 0;
  }
  /// The tensors that it keeps in the KV cache, for a document of so many positions.
  virtual std::vector<CachedTensor> cached(const CacheSize& /*size*/) const { return {}; }
};

/// A copy of the residual stream's gradient in the pass's precision. It stays as it is while that
/// stream moves on, so a weight gradient can be taken from it later.
Tensor branch_gradient(const Pass& pass);

/// Writes the gradient of a vector, if it is trained, as the sum of `terms` [tokens, size].
void sum_into_gradient(const Pass& pass, const Tensor& terms, WeightId vector);

}  // namespace turnout
