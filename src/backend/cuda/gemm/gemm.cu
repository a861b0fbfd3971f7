#include "backend/cuda/export.h"
#include "backend/cuda/gemm/decode_gemm.h"
#include "backend/cuda/gemm/dequantize.h"
#include "backend/cuda/gemm/group_plan.h"
#include "backend/cuda/gemm/plain_gemm.h"
#include "backend/cuda/gemm/sum_parts.h"
#include "backend/cuda/rowwise/heads.h"

namespace turnout::cuda {

const Exported<PlainGemm, ForEach<SumGemmParts>, PlanGroups, ClearTail, ClearEmptyGroups,
               ForEachCell<DequantizePack>, DecodeGemm<StridedLines>, DecodeGemm<QuantizedLines>>
    gemm_kernels;

}  // namespace turnout::cuda
