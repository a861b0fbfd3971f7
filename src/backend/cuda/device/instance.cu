// Compiled once for each row of kInstances, as TURNOUT_INSTANCE.

#if TURNOUT_ARCHITECTURE == 80
#include "backend/cuda/device/portable_product.h"
#else
#include "backend/cuda/device/tma_product.h"
#endif

namespace turnout::cuda {

static_assert(kInstances[TURNOUT_INSTANCE].architecture == TURNOUT_ARCHITECTURE);

template <int kNumber>
const char* BuiltInstance<kNumber>::run(const ProductLaunch& launch, Scratch& scratch,
                                        cudaStream_t stream) {
  return CutlassProduct<kNumber>::run(launch, scratch, stream);
}

template <int kNumber>
bool BuiltInstance<kNumber>::agrees_on_layouts() {
  constexpr Product kProduct = kInstances[kNumber].product;
  constexpr Index kStride = (Index{1} << 33) + 8;
  const std::array ours{offset_in(a_runs_along_k(kProduct), kStride, 3, 5),
                        offset_in(b_runs_along_k(kProduct), kStride, 3, 5), 3 * kStride + 5};
  return CutlassProduct<kNumber>::offsets_of(kStride, 3, 5) == ours &&
         CutlassProduct<kNumber>::shape_from({2, 3, 4}) == std::array{2, 3, 4};
}

template struct BuiltInstance<TURNOUT_INSTANCE>;

}  // namespace turnout::cuda
