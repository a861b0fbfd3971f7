#include "backend/cuda/export.h"
#include "backend/cuda/rowwise/elementwise.h"

namespace turnout::cuda {

const Exported<ForEach<ScalePack>, ForEach<FillPack>, ForEach<FillInteger>, ForEachCell<CopyHeads>>
    elementwise_kernels;

}  // namespace turnout::cuda
