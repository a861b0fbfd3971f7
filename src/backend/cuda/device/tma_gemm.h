#pragma once

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

// These headers need those above to come first.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include "backend/cuda/device/cutlass_terms.h"
#include "backend/cuda/device/driver_api.h"

// The warp-specialised kernels of Hopper and Blackwell.

namespace turnout::cuda::device {

template <Instance::Schedule>
struct Policies;

template <>
struct Policies<Instance::Schedule::pingpong> {
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong;
};

template <>
struct Policies<Instance::Schedule::cooperative> {
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

template <>
struct Policies<Instance::Schedule::one_sm> {
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm;
};

template <>
struct Policies<Instance::Schedule::two_sm> {
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm;
};

template <int kNumber>
struct CutlassGemm {
  static constexpr Instance kRow = kInstances[kNumber];
  using Types = Operands<kRow.kind>;
  using Out = typename Types::Out;
  using Architecture =
      std::conditional_t<kRow.architecture == 90, cutlass::arch::Sm90, cutlass::arch::Sm100>;
  using Tile = cute::Shape<cute::Int<kRow.tile_m>, cute::Int<kRow.tile_n>, cute::Int<kRow.tile_k>>;
  using Cluster = cute::Shape<cute::Int<kRow.cluster_m>, cute::Int<kRow.cluster_n>, cute::_1>;
  using Shape = cute::Shape<int, int, int>;

  // A pointer to a layout means one stride for each group.
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Architecture, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Out, RowMajor*,
      Types::kOutAlignment, Out, RowMajor*, Types::kOutAlignment,
      typename Policies<kRow.schedule>::Epilogue,
      cutlass::epilogue::fusion::LinearCombination<Out, float>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Architecture, cutlass::arch::OpClassTensorOp, Element, typename Types::LayoutA*,
      kPackElements, Element, typename Types::LayoutB*, kPackElements, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Policies<kRow.schedule>::Mainloop>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape>,
                                                      Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  using StrideA = typename Kernel::InternalStrideA;
  using StrideB = typename Kernel::InternalStrideB;
  using StrideOut = typename Kernel::InternalStrideD;
  static_assert(Kernel::SharedStorageSize <= 227 * 1024);

  static typename Gemm::Arguments arguments_of(const GroupedGemm& call) {
    const GroupProblems& problems = call.problems;
    auto* out_strides = reinterpret_cast<StrideOut*>(problems.out_strides);
    const auto as_inputs = [](void** pointers) {
      return const_cast<const Element**>(reinterpret_cast<Element**>(pointers));
    };
    auto** out = reinterpret_cast<Out**>(problems.out);
    // With no shapes on the host, it starts a block on each SM that it is told of.
    typename Gemm::Arguments arguments{
        cutlass::gemm::GemmUniversalMode::kGrouped,
        {call.groups, reinterpret_cast<Shape*>(problems.shapes), nullptr},
        {as_inputs(problems.a), reinterpret_cast<StrideA*>(problems.a_strides),
         as_inputs(problems.b), reinterpret_cast<StrideB*>(problems.b_strides)},
        {{}, const_cast<const Out**>(out), out_strides, out, out_strides}};
    arguments.epilogue.thread.alpha = call.alpha;
    arguments.epilogue.thread.beta = call.beta;
    arguments.hw_info.device_id = call.device;
    arguments.hw_info.sm_count = call.multiprocessors;
    return arguments;
  }

  // The check needs the real pointers: with a null `out`, CUTLASS refuses to accumulate.
  static Failure check(const GroupedGemm& call, Scratch scratch) {
    const auto arguments = arguments_of(call);
    if (const Failure refusal = refusal_of(Gemm::can_implement(arguments))) return refusal;
    return check_scratch(scratch, Gemm::get_workspace_size(arguments));
  }

  static cudaError_t load() {
    return load_kernel(cutlass::device_kernel<Kernel>, Kernel::SharedStorageSize);
  }

  static Failure run(const GroupedGemm& call, Scratch scratch, cudaStream_t stream) {
    Gemm gemm;
    cutlass::Status status = gemm.initialize(arguments_of(call), scratch.data, stream);
    if (const Failure failure = take_tensor_map_failure()) return failure;
    if (status == cutlass::Status::kSuccess) status = gemm.run(stream);
    return launch_failure(status, load);
  }

  static std::array<int, 3> shape_from(const std::array<std::int32_t, 3>& ours) {
    const auto shape = read_as<Shape>(ours);
    return {cute::get<0>(shape), cute::get<1>(shape), cute::get<2>(shape)};
  }

  /// The offsets of element (i, j) in a [m, k], b [n, k] and out [m, n], as CUTLASS computes them.
  static std::array<Index, 3> offsets_of(Index stride, int i, int j) {
    const auto offset = [&](auto theirs) -> Index {
      return cute::make_layout(cute::make_shape(64, 64, 1), theirs)(i, j, 0);
    };
    return {offset(read_as<StrideA>(stride)), offset(read_as<StrideB>(stride)),
            offset(read_as<StrideOut>(stride))};
  }
};

}  // namespace turnout::cuda::device
