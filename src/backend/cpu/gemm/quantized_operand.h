#pragma once

#include "backend/cpu/simd/simd.h"
#include "ops/weight_view.h"

namespace turnout::cpu {

/// One expert's quantised matrix as a GEMM's right operand, indexed by (outer, depth). A worker
/// dequantises the block that it is about to pack, so no more than that exists, and it stays in the
/// L2 cache.
struct QuantizedOperand {
  const WeightView* weight = nullptr;
  Index expert = 0, first_outer = 0, first_depth = 0;

  explicit operator bool() const { return weight != nullptr; }
  QuantizedOperand from(Index outer, Index depth) const {
    return {weight, expert, first_outer + outer, first_depth + depth};
  }

  /// The floats of scratch that `dequantize` needs for up to so many on either axis.
  static Index scratch_floats(Index most_side);
  /// Dequantises its first `outer` × `depth` elements into `scratch`, and returns them.
  Operand dequantize(const Simd& simd, Index outer, Index depth, float* scratch) const;
  /// sums [outer] (+)= left [depth] · those elementsᵀ, without scratch, if the instruction set can
  /// do that. Returns whether it did. The view is not transposed.
  bool multiply_row(const Simd& simd, Row left, Index outer, Index depth, float* sums,
                    bool accumulate) const;
  /// The codes and the scales of those elements, for prefetching. It stops where a part ends.
  std::array<Prefetcher::Runs, 2> runs(Index outer, Index depth) const;
};

}  // namespace turnout::cpu
