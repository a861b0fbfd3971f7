#pragma once

#include <vector>

#include "io/safetensors.h"
#include "kernels/adamw.h"
#include "model/parameters.h"
#include "train/options.h"

namespace turnout {

/// AdamW with clipping by the global norm.
class Optimizer {
 public:
  /// The moments are undefined until `reset`, or until they are loaded.
  Optimizer(Arena& arena, const Parameters& parameters);

  void reset(Context& context) const;
  double gradient_norm(Context& context) const;
  void update(Context& context, const OptimizerOptions& options, Index step, double learning_rate,
              double gradient_norm) const;

  /// Named as PyTorch names them, after their parameter.
  const std::vector<NamedTensor>& moments() const { return moments_; }

 private:
  std::vector<AdamWTensors> tensors_;
  std::vector<Tensor> gradients_;
  std::vector<NamedTensor> moments_;
};

}  // namespace turnout
