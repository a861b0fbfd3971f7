#pragma once

#include <algorithm>

#include "backend/cpu/parallel.h"
#include "backend/cpu/simd/simd.h"
#include "ops/scan_call.h"

namespace turnout::cpu {

/// One thread, as the Team of ops/chunked_scan.h. Its products are those of the f32 micro-kernel.
class ThreadTeam {
 public:
  /// `packed` is a worker's row of `allocate_packed`.
  ThreadTeam(const Simd& simd, const ScanCall& call, Word* packed)
      : simd_(simd), left_(packed), right_(packed + left_words(simd, call)) {}

  static Tensor allocate_packed(Context& context, const ScanCall& call) {
    const Simd& simd = simd_of(context);
    return worker_scratch(
        context, "scan.packed",
        left_words(simd, call) + simd.floats.right_words(widest(call), widest(call)));
  }

  void multiply(ScanMatrix left, ScanMatrix right, ScanMatrix out, int rows, int columns, int depth,
                bool accumulates) const {
    const MicroKernel& kernel = simd_.floats;
    kernel.multiply(
        kernel.pack_left({row(left, 0), left.stride, !left.is_transposed}, rows, depth, left_),
        kernel.pack_right({row(right, 0), right.stride, right.is_transposed}, columns, depth,
                          right_),
        depth, {&out(0, 0), out.stride, rows, columns}, accumulates);
  }

  void scale_rows(ScanMatrix input, RowFactors factors, ScanMatrix out, int rows, int columns,
                  bool accumulates) const {
    for (int i = 0; i < rows; ++i)
      simd_.scale(row(input, i), factors[i], row(out, i), columns, accumulates);
  }

  void dot_rows(ScanMatrix first, ScanMatrix second, float* out, int rows, int columns) const {
    for (int i = 0; i < rows; ++i) out[i] = simd_.dot(row(first, i), row(second, i), columns);
  }

  void invert(ScanMatrix lower, ScanMatrix out, int size) const {
    simd_.invert_unit_lower({&lower(0, 0), lower.stride, size, size},
                            {&out(0, 0), out.stride, size, size});
  }

  template <class Body>
  static void each(int count, const Body& body) {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  static void each(int rows, int columns, Body body) {
    for (int i = 0; i < rows; ++i) {
#pragma omp simd
      for (int j = 0; j < columns; ++j) body(i, j);
    }
  }

 private:
  static Index widest(const ScanCall& call) {
    return std::max({call.key_dim, call.value_dim, kScanChunk});
  }
  static Index left_words(const Simd& simd, const ScanCall& call) {
    return simd.floats.left_words(widest(call), widest(call));
  }
  static Row row(ScanMatrix matrix, int i) {
    return Row(matrix.data, matrix.is_bf16 ? DType::bf16 : DType::f32) + i * matrix.stride;
  }

  const Simd& simd_;
  Word *left_, *right_;
};

}  // namespace turnout::cpu
