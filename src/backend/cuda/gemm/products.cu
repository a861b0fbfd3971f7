#include "backend/cuda/export.h"
#include "backend/cuda/gemm/group_plan.h"
#include "backend/cuda/gemm/plain_product.h"
#include "backend/cuda/gemm/sum_parts.h"

namespace turnout::cuda {

const Exported<PlainProduct, ForEach<SumProductParts>, PlanGroups, ClearTail, ClearEmptyGroups>
    product_kernels;

}  // namespace turnout::cuda
