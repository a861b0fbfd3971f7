#include "backend/cuda/attention/mma_backward.h"
#include "backend/cuda/attention/mma_forward.h"
#include "backend/cuda/attention/mma_shapes.h"
#include "backend/cuda/export.h"

namespace turnout::cuda::flash {

template <class... Shapes>
Exported<MmaForward<Shapes>..., MmaQueryGradient<Shapes>..., MmaKeyValueGradient<Shapes>...,
         ForEach<AddShares>>
    kernels_for(ShapeList<Shapes...>);

using MmaKernels = decltype(kernels_for(MmaShapes{}));
const MmaKernels mma_kernels;

}  // namespace turnout::cuda::flash
