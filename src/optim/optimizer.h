#pragma once

#include <array>
#include "nn/parameters.h"
#include "ops/adamw.h"

namespace turnout {

struct AdamWConfig {
  double beta1 = 0.9, beta2 = 0.99, eps = 1e-8, weight_decay = 0.1;
  double clip = 1;  // The largest global gradient norm; 0 turns clipping off.

  /// The kernel's arguments. Clipping scales the gradient by min(1, clip / (norm + 1e-6)).
  AdamWStep at(Index step, double lr, double gradient_norm) const;
};

/// AdamW, on the part of each parameter that this rank owns (ZeRO-1). The planner and checkpoints
/// know an optimiser only by the state that it declares here.
class Optimizer {
 public:
  /// One tensor that it keeps for each trained parameter, with the same elements.
  struct StateSpec {
    const char* suffix;  // After the parameter's name, as in PyTorch's state dicts.
    DType dtype;
  };
  /// This rank's part of one of those, flat.
  struct State {
    std::string name;
    const Parameter* parameter;
    Tensor owned;
  };

  static constexpr std::array<StateSpec, 2> kState{
      {{".exp_avg", DType::f32}, {".exp_avg_sq", DType::f32}}};
  static Index state_bytes_per_element();

  /// The state is undefined until `reset`, or until it is loaded.
  Optimizer(Arena& arena, const Parameters& parameters);

  const std::vector<State>& state() const { return state_; }
  void reset(Context& context) const;
  /// Returns f64 [1], which lasts until the next call. Summed over the ranks, it is the square of
  /// the global gradient norm.
  Tensor gradient_squares(Context& context) const;
  void update(Context& context, const AdamWStep& step) const;

 private:
  std::vector<AdamWTensors> tensors_;
  std::vector<Tensor> gradients_;
  Tensor squares_;
  std::vector<State> state_;
};

}  // namespace turnout
