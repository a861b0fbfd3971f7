#pragma once

#include "backend/cpu/gemm/tiles.h"
#include "backend/cpu/groups.h"
#include "ops/experts.h"
#include "ops/gemm.h"

namespace turnout::cpu {

/// A grouped GEMM of each group's rows with its projection. An adapter extends the depth by its
/// rank:
///   out [rows, out] = [input, low_rank] · [weight, lora_b]ᵀ
///   low_rank [rows, rank] = lora_scale · input · lora_aᵀ
class GroupedProjection {
 public:
  GroupedProjection(Context& context, const Groups& groups, const RowSource& input,
                    const Projection& projection, const Tensor& low_rank, Index sides = 1);

  /// Fills `low_rank`, if there is an adapter.
  void reduce_rank() const;
  /// Multiplies the rows from `first_row` on. `low_rank` must have been filled.
  void run(Index first_row, const Epilogue& epilogue) const;
  /// Multiplies all rows, and writes the results to the same rows of `out`.
  void run_into(const Tensor& out, Write write = Write::overwrite) const;
  void scale_into(const Tensor& out, float factor) const;

 private:
  GemmProblem problem_of(Index group, Index first_row) const;

  Context& context_;
  Groups groups_;
  RowSource input_;
  Projection projection_;
  Tensor low_rank_;
  TiledGemm gemm_;
};

}  // namespace turnout::cpu
