#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include <cstring>
#include <type_traits>

#include "backend/cuda/device/instance.h"

// Our products in CUTLASS's terms, where B is [k, n].

namespace turnout::cuda {

using Element = cutlass::bfloat16_t;
using RowMajor = cutlass::layout::RowMajor;
using ColumnMajor = cutlass::layout::ColumnMajor;

template <Product kProduct>
struct Operands {
  using LayoutA = std::conditional_t<a_runs_along_k(kProduct), RowMajor, ColumnMajor>;
  using LayoutB = std::conditional_t<b_runs_along_k(kProduct), ColumnMajor, RowMajor>;
  using Out = std::conditional_t<kProduct == Product::weight_gradient_f32, float, Element>;
  static constexpr int kOutAlignment = kPackBytes / sizeof(Out);
};

/// The same bytes, as CUTLASS's kernels will read them.
template <class Theirs, class Ours>
Theirs read_as(const Ours& ours) {
  static_assert(sizeof(Theirs) == sizeof(Ours));
  Theirs theirs;
  std::memcpy(static_cast<void*>(&theirs), &ours, sizeof ours);
  return theirs;
}

inline const char* failure_of(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return nullptr;
  const char* cause = failure_of(cudaGetLastError());
  return cause != nullptr ? cause : cutlassGetStatusString(status);
}

}  // namespace turnout::cuda
