#pragma once

#include <cutlass/gemm/kernel/default_gemm_grouped.h>

// This header needs the one above to come first.
#include <cutlass/gemm/device/gemm_grouped.h>

#include "backend/cuda/device/cutlass_terms.h"

// The grouped GEMM for sm_80 and later, whose 64 KiB of shared memory fit all of those GPUs. It has
// the same interface as the one in tma_gemm.h.

namespace turnout::cuda::device {

template <int kNumber>
struct CutlassGemm {
  static constexpr Instance kRow = kInstances[kNumber];
  static constexpr int kStages = 4;
  using Types = Operands<kRow.kind>;
  using Out = typename Types::Out;
  using LayoutA = typename Types::LayoutA;
  using LayoutB = typename Types::LayoutB;
  using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Element, LayoutA, cutlass::ComplexTransform::kNone, kPackElements, Element, LayoutB,
      cutlass::ComplexTransform::kNone, kPackElements, Out, RowMajor, float,
      cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
      cutlass::gemm::GemmShape<kRow.tile_m, kRow.tile_n, kRow.tile_k>,
      cutlass::gemm::GemmShape<64, 64, kRow.tile_k>, cutlass::gemm::GemmShape<16, 8, 16>,
      cutlass::epilogue::thread::LinearCombination<Out, Types::kOutAlignment, float, float>,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, kStages,
      cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly>::GemmKernel;
  using Gemm = cutlass::gemm::device::GemmGrouped<Kernel>;

  static typename Gemm::Arguments arguments_of(const GroupedGemm& call, int blocks) {
    const GroupProblems& problems = call.problems;
    auto** out = reinterpret_cast<Out**>(problems.out);
    return typename Gemm::Arguments(
        reinterpret_cast<cutlass::gemm::GemmCoord*>(problems.shapes), call.groups, blocks,
        {call.alpha, call.beta}, reinterpret_cast<Element**>(problems.a),
        reinterpret_cast<Element**>(problems.b), out, out, problems.a_strides, problems.b_strides,
        problems.out_strides, problems.out_strides);
  }

  static Failure check(const GroupedGemm& call, Scratch scratch) {
    const auto arguments = arguments_of(call, call.multiprocessors);
    if (const Failure refusal = refusal_of(Gemm::can_implement(arguments))) return refusal;
    return check_scratch(scratch, Gemm::get_workspace_size(arguments));
  }

  static cudaError_t load() {
    return load_kernel(cutlass::Kernel<Kernel>, sizeof(typename Kernel::SharedStorage));
  }

  // The GPU spreads these blocks over all SMs, so reserving SMs frees a part of each, not whole
  // ones.
  static Failure run(const GroupedGemm& call, Scratch scratch, cudaStream_t stream) {
    const int blocks = Gemm::sufficient(nullptr, 0, call.multiprocessors);
    if (blocks == 0) return launch_failure(cutlass::Status::kErrorArchMismatch, load);
    Gemm gemm;
    cutlass::Status status = gemm.initialize(arguments_of(call, blocks), scratch.data, stream);
    if (status == cutlass::Status::kSuccess) status = gemm.run(stream);
    return launch_failure(status, load);
  }

  static std::array<int, 3> shape_from(const std::array<std::int32_t, 3>& ours) {
    const auto shape = read_as<cutlass::gemm::GemmCoord>(ours);
    return {shape.m(), shape.n(), shape.k()};
  }

  static std::array<Index, 3> offsets_of(Index stride, int i, int j) {
    return {LayoutA(stride)({i, j}), LayoutB(stride)({j, i}), RowMajor(stride)({i, j})};
  }
};

}  // namespace turnout::cuda::device
