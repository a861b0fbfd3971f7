#pragma once

#include "kernels/cpu/groups.h"
#include "kernels/cpu/tiles.h"
#include "kernels/experts.h"
#include "kernels/gemm.h"

namespace turnout::cpu {

/// Each group's rows times its projection. The adapter adds its rank to the product's depth:
///   [input, low_rank] · [weight, lora_b]ᵀ, where low_rank = lora_scale · input · lora_aᵀ.
class GroupedProjection {
 public:
  /// Called with the f32 sums of one row, for the task's columns.
  using Finish = FunctionRef<void(const TileTask&, Index row, float* sums)>;

  GroupedProjection(Context& context, const Groups& groups, const RowSource& input,
                    const Projection& projection, const Tensor& low_rank, Index sides = 1);

  /// Fills `low_rank`, if there is an adapter.
  void reduce_rank() const;
  /// For the rows from `first_row` on. `low_rank` must have been filled.
  void run(Index first_row, Finish finish) const;
  /// Writes factor · sums to those rows of `out`.
  void run_into(const Tensor& out, float factor = 1) const;
  const TiledProduct& product() const { return product_; }

 private:
  Context& context_;
  Groups groups_;
  RowSource input_;
  Projection projection_;
  Tensor low_rank_;
  TiledProduct product_;
};

}  // namespace turnout::cpu
