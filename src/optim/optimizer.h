#pragma once

#include "hf/weights/tensor_files.h"
#include "nn/parameters.h"
#include "ops/adamw.h"

namespace turnout {

/// AdamW on the parts of the parameters that this rank owns.
class Optimizer {
 public:
  /// The moments are undefined until `reset`, or until they are loaded.
  Optimizer(Arena& arena, const Parameters& parameters);

  void reset(Context& context) const;
  /// Into f64 [1], which lasts until the next call. Summed over the ranks, it counts each element
  /// of the gradient once.
  Tensor gradient_squares(Context& context) const;
  void update(Context& context, const AdamWStep& step) const;

  /// Named as PyTorch names them, after their parameter.
  const std::vector<StoredTensor>& moments() const { return moments_; }

 private:
  std::vector<AdamWTensors> tensors_;
  std::vector<Tensor> gradients_;
  Tensor squares_;
  std::vector<StoredTensor> moments_;
};

}  // namespace turnout
