#pragma once

#include "nn/lora_matrix.h"

namespace turnout {

/// One or more of PyTorch's linear layers on the same input, with their outputs side by side.
class Linear {
 public:
  struct State {
    Tensor input{}, low_rank{};
    Tensor d_out{}, d_low_rank{};  // Left for backward_weights.
  };

  struct Layout {
    std::vector<std::pair<std::string, Index>> modules;  // Names, with their output widths.
    Index input_width;
    bool has_bias = false;
    ParameterKind kind = ParameterKind::matrix;
  };

  Linear(Parameters& parameters, NodeId site, const Layout& layout, const FinetuneSpec& finetune);

  Index output_width(const Pass& pass) const { return matrix_.shape(pass)[0]; }

  void forward(const Pass& pass, State& state, const Tensor& input, const Tensor& out,
               Write write = Write::overwrite) const;
  /// Into a new buffer among what the pass saves.
  Tensor forward(const Pass& pass, State& state, const Tensor& input) const;
  /// `d_out` must last until backward_weights.
  void backward_input(const Pass& pass, State& state, const Tensor& d_out, const Tensor& d_input,
                      Write write = Write::overwrite) const;
  void backward_weights(const Pass& pass, const State& state) const;

 private:
  Matrix matrix_;
  std::optional<WeightId> bias_;
};

/// Declares the modules' `weight`s, end to end.
WeightId declare_weights(Parameters& parameters, NodeId site, const Linear::Layout& layout);

}  // namespace turnout
