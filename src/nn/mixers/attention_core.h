#pragma once

#include <optional>
#include <string>
#include "nn/linear.h"
#include "nn/mixers/spec.h"

namespace turnout {

/// What GQA and MLA share: causal attention over given heads, and `o_proj`.
///   residual += o_proj(softmax(scale · q · kᵀ, and any sink) · v, times any sigmoid(gate))
///   q [tokens, heads, head_dim], k [tokens, kv_heads, head_dim], v [tokens, kv_heads, value_dim]
class AttentionCore {
 public:
  struct Options {
    AttentionShape shape;
    double score_scale;
    Index sliding_window;
    bool output_bias;
    bool has_sinks = false;
    std::string output_name = "o_proj";
  };
  struct State {
    Attention attention;
    Tensor gate;
    Linear::State output;
  };

  AttentionCore(const ModuleScope& scope, const Options& options);

  /// `gate` is [tokens, heads, value_dim], or absent. It keeps any cache as `cached` describes.
  void forward(const Pass& pass, State& state, const AttentionHeads& heads,
               const Tensor& gate = {}) const;
  // The steps of `forward`, for a mixer with a cache of its own.
  Tensor allocate_out(const Pass& pass) const;
  Attention attend(const Pass& pass, const AttentionHeads& heads, const Documents& documents,
                   const Tensor& out) const;
  void project_out(const Pass& pass, State& state, const Tensor& out,
                   const Tensor& gate = {}) const;

  /// The backward pass of `o_proj`. The result is in the workspace, for `backward_heads`.
  Tensor backward_output(const Pass& pass, State& state, const Tensor& d_out) const;
  /// Overwrites the gradients of the queries, keys and values, and of any gate.
  void backward_heads(const Pass& pass, const State& state, const Tensor& d_attended,
                      const AttentionHeads& gradients, const Tensor& d_gate = {}) const;
  void backward_weights(const Pass& pass, const State& state) const;
  std::vector<CachedTensor> cached(const CacheSize& size) const;
  double flops(Phase phase, Index seq_len) const;
  double context_bytes(Phase phase, Index ranks, DType precision) const;

 private:
  void attend_cached(const Pass& pass, const CachedSequence& sequence, const AttentionHeads& heads,
                     const Tensor& out) const;

  Index layer_;
  Options options_;
  Linear output_;
  std::optional<WeightId> sinks_;
};

}  // namespace turnout
