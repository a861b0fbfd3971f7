#include "backend/cuda/export.h"
#include "backend/cuda/strided_copy.h"

namespace turnout::cuda {

const Exported<ForEach<StridedCopy<Words>>, ForEach<StridedCopy<std::uint8_t>>,
               ForEach<StridedCopy<std::uint16_t>>>
    strided_copies;

}  // namespace turnout::cuda
