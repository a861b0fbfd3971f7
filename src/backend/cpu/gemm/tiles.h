#pragma once

#include <span>

#include "backend/cpu/backend.h"
#include "backend/cpu/gemm/quantized_operand.h"
#include "backend/cpu/simd/simd.h"
#include "core/function_ref.h"

// The one blocked, packed, threaded GEMM that every matrix kernel on the CPU is built on. A dense
// GEMM is a grouped one with one group. "Depth" is the inner dimension, K.
//
// A tile packs a block of its right operand for the L2 cache, and multiplies strips of the left
// operand (six rows, or 32 with AMX) by it. Gathered rows, such as an expert's tokens, are read in
// place through their indices. Each finished strip goes to an epilogue while it is still in cache,
// or straight to the output.
//
// Between its multiply-adds, the micro-kernel prefetches the next strip, the rows that the epilogue
// will touch, and the next block of weights, even if that belongs to another tile. So reading
// weights overlaps with arithmetic, which matters most when an expert has few rows.
//
//                     left                          right                            ragged along
//   forward           tokens                        weights, transposed in packing   rows
//   input gradient    output gradient               weights                          rows
//   weight gradient   output gradient, transposed   tokens                           depth

namespace turnout::cpu {

struct TileJob;

/// One term of a sum of GEMMs: left [rows, depth] · right [columns, depth]ᵀ.
struct Term {
  Operand left, right;
  Index depth = 0;
  QuantizedOperand quantized{};  // If set, it stands in place of `right`.
};

/// One group's GEMM: the output's rows from `first_row` on are base + extra, where `extra` is an
/// adapter's term and may be empty.
struct GemmProblem {
  Index first_row, rows;
  Term base, extra{};
};

/// A rectangle of one group's output, over the whole depth.
struct OutputTile {
  Index group, row, rows, column, columns;
  /// The distance in floats from the gate's sums to up's, if there are two sides.
  Index side_stride;
};

/// What happens to finished rows, while they are still in cache.
struct Epilogue {
  /// Is called with a row's index in the whole output, and its f32 sums for the tile's columns,
  /// which it may change.
  FunctionRef<void(const OutputTile&, Index row, float* sums)> finish;
  /// The matrices that `finish` reads or writes at that row and those columns, for prefetching.
  std::span<const Operand> touched{};
  /// A power of two. Every tile starts at a multiple of so many columns.
  Index column_unit = 1;
};

/// Runs a grouped GEMM on all threads. Rows and columns are cut to suit them. Depth is cut by shape
/// alone, and each output is summed by one worker in depth order, so they cannot change a result.
class TiledGemm {
 public:
  /// The output has one or two sides of `columns` each. Two are a gated layer's gate and up, of
  /// which a tile takes the same columns, so that its epilogue can apply the activation. No
  /// group's `extra` is deeper than `extra_depth`.
  TiledGemm(Context& context, bool all_bf16, Index columns, Index sides = 1, Index extra_depth = 0,
            bool dequantizes = false);

  using ProblemOf = FunctionRef<GemmProblem(Index group)>;
  void run(Index groups, ProblemOf problem_of, const Epilogue& epilogue) const;
  /// Writes to `out`, which is [rows, columns] or [groups, rows, columns]. A group whose depth is 0
  /// adds nothing.
  void run_into(Index groups, ProblemOf problem_of, const Tensor& out, Write write) const;

 private:
  void run(Index groups, ProblemOf problem_of, TileJob& job) const;

  Context& context_;
  const MicroKernel& kernel_;
  Index columns_, sides_, extra_depth_;
  bool dequantizes_;
};

}  // namespace turnout::cpu
