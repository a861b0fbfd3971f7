#pragma once

#include "nn/lora_matrix.h"

namespace turnout {

/// One or more of PyTorch's linear layers on the same input, fused into one GEMM:
///   out [tokens, Σ output widths] = input [tokens, input_width] · weightᵀ + bias, plus any LoRA
class Linear {
 public:
  struct State {
    Tensor input{}, low_rank{};
    Tensor d_out{}, d_low_rank{};  // From backward_input, for backward_weights.
  };

  struct Layout {
    std::vector<std::pair<std::string, Index>> modules;  // Names, with their output widths.
    Index input_width;
    bool has_bias = false;
    Role role = Role::projection;
    bool is_f32 = false;
    bool takes_adapter = true;
  };

  Linear(const ModuleScope& scope, const Layout& layout);

  Index output_width() const { return output_width_; }
  /// For one token, in the forward pass or in either half of the backward pass.
  double flops() const { return 2 * static_cast<double>(output_width_ * input_width_); }

  void forward(const Pass& pass, State& state, const Tensor& input, const Tensor& out,
               Write write = Write::overwrite) const;
  /// The result goes to a new buffer among the saved activations.
  Tensor forward(const Pass& pass, State& state, const Tensor& input) const;
  /// `d_out` must last until backward_weights.
  void backward_input(const Pass& pass, State& state, const Tensor& d_out, const Tensor& d_input,
                      Write write = Write::overwrite) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  Index input_width_, output_width_ = 0;
  LoraMatrix matrix_;
  std::optional<WeightId> bias_;
};

/// Declares the modules' `weight`s, end to end.
WeightId declare_weights(const ModuleScope& scope, const Linear::Layout& layout);

}  // namespace turnout
