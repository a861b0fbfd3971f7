#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include <cstring>
#include <type_traits>

#include "backend/cuda/device/failure.h"
#include "backend/cuda/gemm/instances.h"

// The types and layouts of our GEMMs in CUTLASS's terms, where B is [k, n].

namespace turnout::cuda::device {

using Element = cutlass::bfloat16_t;
using RowMajor = cutlass::layout::RowMajor;
using ColumnMajor = cutlass::layout::ColumnMajor;

template <GemmKind kKind>
struct Operands {
  using LayoutA = std::conditional_t<a_runs_along_k(kKind), RowMajor, ColumnMajor>;
  using LayoutB = std::conditional_t<b_runs_along_k(kKind), ColumnMajor, RowMajor>;
  using Out = std::conditional_t<kKind == GemmKind::weight_gradient_f32, float, Element>;
  static constexpr int kOutAlignment = kPackBytes / sizeof(Out);
};

/// Reinterprets one of our values as CUTLASS's type, as its kernels will.
template <class Theirs, class Ours>
Theirs read_as(const Ours& ours) {
  static_assert(sizeof(Theirs) == sizeof(Ours));
  Theirs theirs;
  std::memcpy(static_cast<void*>(&theirs), &ours, sizeof ours);
  return theirs;
}

inline Failure refusal_of(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return nullptr;
  return within("it refuses the GEMM", cutlassGetStatusString(status));
}

/// Loads the kernel on this thread's device, and lets it have its shared memory there.
template <class Params>
cudaError_t load_kernel(void (*kernel)(Params), int shared_bytes) {
  const auto* function = reinterpret_cast<const void*>(kernel);
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, function);
  if (error != cudaSuccess) return error;
  return cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
}

/// CUTLASS discards CUDA's error. Most errors also stop the kernel from loading, so loading it
/// again recovers the cause.
inline Failure launch_failure(cutlass::Status status, cudaError_t (*load)()) {
  if (status == cutlass::Status::kSuccess) return nullptr;
  const Failure cause = failure_of(load());
  return cause != nullptr ? cause : within("its launch failed", cutlassGetStatusString(status));
}

}  // namespace turnout::cuda::device
