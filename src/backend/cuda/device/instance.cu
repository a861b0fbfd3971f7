// Compiled once for each row of kInstances, as TURNOUT_INSTANCE.

#include "backend/cuda/device/grouped.h"

#if TURNOUT_ARCHITECTURE == 80
#include "backend/cuda/device/portable_gemm.h"
#else
#include "backend/cuda/device/tma_gemm.h"
#endif

// Without its architecture's own features, a kernel still compiles, and only prints an error.
#if defined(__CUDA_ARCH__) && TURNOUT_ARCHITECTURE != 80 && \
    !defined(CUTLASS_ARCH_MMA_SM90A_ENABLED) && !defined(CUTLASS_ARCH_MMA_SM100A_ENABLED)
#error "Compile this for sm_90a or sm_100a."
#endif

namespace turnout::cuda::device {
namespace {

using Built = CutlassGemm<TURNOUT_INSTANCE>;
static_assert(kInstances[TURNOUT_INSTANCE].architecture == TURNOUT_ARCHITECTURE);

bool agrees_on_layouts() {
  constexpr GemmKind kKind = kInstances[TURNOUT_INSTANCE].kind;
  constexpr Index kStride = (Index{1} << 33) + 8;
  const std::array ours{offset_in(a_runs_along_k(kKind), kStride, 3, 5),
                        offset_in(b_runs_along_k(kKind), kStride, 3, 5), 3 * kStride + 5};
  return Built::offsets_of(kStride, 3, 5) == ours &&
         Built::shape_from({2, 3, 4}) == std::array{2, 3, 4};
}

const struct Registration {
  Registration() noexcept {
    register_instance(TURNOUT_INSTANCE, {Built::check, Built::run, Built::load, agrees_on_layouts});
  }
} registration;

}  // namespace
}  // namespace turnout::cuda::device
