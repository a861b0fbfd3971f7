#pragma once

#include <optional>

#include "core/function_ref.h"
#include "nn/pass.h"
#include "ops/linear.h"

namespace turnout {

/// A weight that multiplies, with the adapters that the run gives it: a matrix, a stack of experts,
/// or matrices that lie end to end. Each of the last has an adapter of its own, and together those
/// act as one whose B is zero outside its blocks.
class Matrix {
 public:
  Matrix(Parameters& parameters, WeightId weight, const FinetuneSpec& finetune);

  const Shape& shape(const Pass& pass) const { return pass.parameters.weight(weight_).shape; }
  /// It may take workspace.
  Projection value(const Pass& pass) const;
  /// Room for what passes through the adapter. Absent if there is none.
  Tensor low_rank(Arena& arena, DType dtype, Index rows) const;
  bool is_trained(const Pass& pass) const;
  /// Calls `compute` for each gradient that is wanted, with that member set. One at a time, because
  /// a split weight's gradient starts afresh while a whole one's accumulates.
  void write_gradients(const Pass& pass, FunctionRef<void(const Projection&, Write)> compute) const;

 private:
  struct Block {
    Range rows;     // Of the weight.
    Range columns;  // Of the padded B, one for each of its rank.
    float scale;    // Relative to the adapter's.
  };

  /// Blocks whose B lie end to end, which takes equal ranks.
  struct StoredB {
    WeightId id;
    std::vector<Block> blocks;
  };

  struct Adapter {
    WeightId a;
    std::vector<StoredB> b;
    Index rank;  // Of all blocks together.
    float scale;
    bool is_whole;  // One block, of all the rows.
  };

  /// Gives each block within the stored B and within a padded one.
  static void for_each_block(const StoredB& b, const Tensor& stored, const Tensor& padded,
                             FunctionRef<void(const Tensor&, const Tensor&)> visit);
  /// Multiplies each block's rows of a padded B, or of its gradient, by the block's scale.
  void scale_blocks(const Pass& pass, const Tensor& padded) const;
  Tensor padded_b(const Pass& pass, DType dtype) const;

  WeightId weight_;
  std::optional<Adapter> adapter_;
};

}  // namespace turnout
