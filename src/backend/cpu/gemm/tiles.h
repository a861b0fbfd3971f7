#pragma once

#include <span>

#include "backend/cpu/backend.h"
#include "backend/cpu/simd/simd.h"
#include "core/function_ref.h"

// The one blocked, packed, threaded product that every matrix kernel is built on.

namespace turnout::cpu {

struct TileJob;

/// One product in a sum of them.
struct Term {
  Operand left, right;
  Index depth = 0;
};

/// Rows of the output, from `first_row` on, and the one or two terms that they are the sum of.
struct GroupProduct {
  Index first_row, rows;
  Term base, extra{};
};

/// A worker's share of a product: a rectangle of one group's output, over the whole depth.
struct TileTask {
  Index group, row, rows, column, columns;
  Index side_stride;  // With several sides, each one's sums lie so far after the last's.
};

/// What happens to finished rows, while they are still in cache.
struct Epilogue {
  /// Gets a row's number in the whole output, and its f32 sums for the task's columns, which it may
  /// change.
  FunctionRef<void(const TileTask&, Index row, float* sums)> finish;
  /// Matrices that it reads or writes at that row and those columns. They are prefetched.
  std::span<const Operand> touched{};
};

/// Cuts a grouped product into tasks of similar cost, so that one large group keeps every worker
/// busy. Rows are cut to suit the threads. Columns and depth are cut by shape alone, and each
/// output is summed by one worker in depth order, so the threads cannot change a result.
class TiledProduct {
 public:
  /// The output has one or two sides of `columns` each, and a task takes the same ones of both.
  TiledProduct(Context& context, bool all_bf16, Index columns, Index sides = 1);

  /// How many columns a task takes, in a group whose first term has this depth.
  Index block_columns(Index depth) const;

  using ProductOf = FunctionRef<GroupProduct(Index group)>;
  void run(Index groups, ProductOf product_of, const Epilogue& epilogue) const;
  /// `out` is a matrix, or else has one for each group. A group of no depth adds nothing.
  void run_into(Index groups, ProductOf product_of, const Tensor& out, Write write) const;

 private:
  void run(Index groups, ProductOf product_of, TileJob& job) const;

  Context& context_;
  const MicroKernel& kernel_;
  Index columns_, sides_;
};

}  // namespace turnout::cpu
