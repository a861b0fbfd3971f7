#pragma once

#include "nn/parameters.h"
#include "ops/adamw.h"

namespace turnout {

struct AdamWConfig {
  double beta1 = 0.9, beta2 = 0.99, eps = 1e-8, weight_decay = 0.1;
  double clip = 1;  // The largest global gradient norm; 0 turns clipping off.

  /// The kernel's arguments. Clipping scales the gradient by min(1, clip / (norm + 1e-6)).
  AdamWStep at(Index step, double lr, double gradient_norm) const;
};

/// How memory holds the moments. A checkpoint has them in f32 either way.
enum class MomentType : std::uint8_t { f32, quantized };

/// AdamW, on the part of each parameter that this rank owns (ZeRO-1). The planner and checkpoints
/// know an optimiser only by the state that it declares here.
class Optimizer {
 public:
  /// This rank's part of one moment of one parameter, flat.
  struct State {
    std::string name;  // As in PyTorch's state dicts.
    const Parameter* parameter;
    Tensor owned;
    /// If set, `owned` has both moments, and the second must be loaded before the first.
    std::optional<FieldCodec> codec;
  };

  static Index state_bytes_per_element(MomentType type);

  /// Takes on the parameters that are in this context's memory. The state is undefined until
  /// `reset`, or until it is loaded.
  void add(Context& context, Arena& arena, const Parameters& parameters, MomentType type);

  const std::vector<State>& state() const { return state_; }
  void reset() const;
  /// Returns an f64 [1] for each context, which lasts until the next call. Their sum over the ranks
  /// is the square of the global gradient norm.
  std::vector<Tensor> gradient_squares() const;
  void update(const AdamWStep& step) const;

 private:
  struct Group {
    Context* context;
    Tensor squares;
    std::vector<AdamWTensors> tensors{};
    std::vector<Tensor> gradients{};
  };

  std::vector<Group> groups_;
  std::vector<State> state_;
};

}  // namespace turnout
