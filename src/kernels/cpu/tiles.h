#pragma once

#include <span>

#include "core/function_ref.h"
#include "kernels/context.h"
#include "kernels/cpu/simd/simd.h"

// The one blocked, packed, threaded product that every matrix kernel is built on.

namespace turnout::cpu {

struct GroupExtent {
  Index rows, depth;
};

/// One product in a sum of them.
struct Term {
  Operand left, right;
  Index depth;
};

/// A worker's share of a product: a rectangle of one group's output, over the whole depth.
class TileTask {
 public:
  /// Called with a few finished rows while they are still in cache, and the first one's number
  /// within the group. It may change the sums.
  using Epilogue = FunctionRef<void(Index, const Tile&)>;

  Index group = 0, row = 0, rows = 0, column = 0, columns = 0, depth = 0;

  /// Adds up the group's terms within this rectangle. With several sides, the epilogue finds each
  /// one's sums `side_stride()` after the last.
  void multiply(std::span<const Term> terms, Epilogue epilogue) const;
  /// Multiplies, and writes the result to the group's output.
  void multiply_into(const Operand& left, const Operand& right, Row out, Index out_stride,
                     Write write) const;
  Index side_stride() const { return round_up(columns, kernel_->panel_columns); }

 private:
  friend class TiledProduct;

  void multiply_block(const Term& block, bool is_first, bool is_last, Epilogue epilogue) const;

  Index sides_ = 1, side_columns_ = 0;
  const Simd* simd_ = nullptr;
  const MicroKernel* kernel_ = nullptr;
  float* scratch_ = nullptr;
};

/// Cuts a grouped product into tasks of similar cost, so that one large group keeps every worker
/// busy. Rows are cut to suit the threads. Columns and depth are cut by shape alone, and each
/// output is summed by one worker in depth order, so the threads cannot change a result.
class TiledProduct {
 public:
  /// The output has `sides` · `columns` columns, and a task takes the same ones of each side.
  TiledProduct(Context& context, bool all_bf16, Index columns, Index sides = 1);

  Index block_columns() const { return block_columns_; }
  Index column_blocks() const { return ceil_div(columns_, block_columns_); }
  void run(Index groups, FunctionRef<GroupExtent(Index)> extent_of,
           FunctionRef<void(const TileTask&)> body) const;

 private:
  Context& context_;
  const MicroKernel& kernel_;
  Index columns_, sides_, block_columns_;
};

}  // namespace turnout::cpu
