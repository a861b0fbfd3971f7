#pragma once

#include <optional>

#include "core/function_ref.h"
#include "nn/module.h"
#include "ops/linear.h"

namespace turnout {

/// A weight with the LoRA adapter that the run gives it, if any: W + (alpha / rank) · B · A. The
/// weight is a matrix, a stack of experts, or several matrices fused by rows. Each fused matrix has
/// an adapter of its own, and together they act as one whose B is block-diagonal ("padded"). So
/// they also share one dropout mask.
class LoraMatrix {
 public:
  LoraMatrix(const ModuleScope& scope, WeightId weight);

  const Shape& shape(const Pass& pass) const { return pass.parameters.weight(weight_).shape; }
  /// The factors that it rounds or pads are in the workspace. If the pass has dropout, the scale
  /// includes 1 / (1 - rate).
  Projection value(const Pass& pass) const;
  bool has_dropout() const { return adapter_ && dropout_ > 0; }
  /// The mask of the adapter's input, for tokens with those indices in the step. Only a pass that
  /// trains has one.
  std::optional<DropoutMask> mask(const Pass& pass, const Tensor& token_indices) const;
  /// A new [rows, rank] for the activations between A and B. Absent if there is no adapter.
  Tensor low_rank(Arena& arena, DType dtype, Index rows) const;
  bool is_trained(const Pass& pass) const;
  /// Calls `compute` for each gradient that is wanted, with that member set. One at a time, because
  /// a sharded weight's gradient is overwritten while an unsharded one's accumulates.
  void write_gradients(const Pass& pass, FunctionRef<void(const Projection&, Write)> compute) const;

 private:
  struct Block {
    Range rows;     // The fused weight's rows that it adapts.
    Range columns;  // Its columns of the padded B.
    float scale;    // Its alpha / rank, divided by Adapter::scale.
  };

  /// Blocks whose B lie end to end, which takes equal ranks.
  struct StoredB {
    WeightId id;
    std::vector<Block> blocks;
  };

  struct Adapter {
    WeightId a;
    std::vector<StoredB> b;
    Index rank;  // The sum of the blocks' ranks.
    float scale;
    bool is_whole;  // There is one block, so B needs no padding.
  };

  /// Visits each block as two views: one of the stored B, and one of a padded B.
  static void for_each_block(const StoredB& b, const Tensor& stored, const Tensor& padded,
                             FunctionRef<void(const Tensor&, const Tensor&)> visit);
  /// Multiplies each block's rows of a padded B, or of its gradient, by the block's scale.
  void scale_blocks(const Pass& pass, const Tensor& padded) const;
  Tensor padded_b(const Pass& pass, DType dtype) const;

  bool drops_in(const Pass& pass) const { return has_dropout() && pass.purpose == Purpose::train; }

  WeightId weight_;
  double dropout_;
  std::optional<Adapter> adapter_;
};

}  // namespace turnout
