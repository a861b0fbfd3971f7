#include "backend/cuda/export.h"
#include "backend/cuda/rowwise/column_sums.h"
#include "backend/cuda/rowwise/cross_entropy.h"
#include "backend/cuda/rowwise/dropout.h"
#include "backend/cuda/rowwise/elementwise.h"
#include "backend/cuda/rowwise/embedding.h"
#include "backend/cuda/rowwise/norm.h"
#include "backend/cuda/rowwise/optimizer.h"
#include "backend/cuda/rowwise/pointwise.h"
#include "backend/cuda/rowwise/rotary.h"

namespace turnout::cuda {

const Exported<ForEach<ScalePack>, ForEach<FillPack>, ForEach<FillInteger>, ForEachCell<CopyHeads>,
               ForEachCell<ApplyPointwise>, ForEachCell<MaskPack>, SumColumnRuns>
    elementwise_kernels;

const Exported<SumChunkSquares, AddChunkSums, UpdateAdamW, UpdateQuantizedAdamW> optimizer_kernels;

const Exported<NormForward<simt::kWarp>, NormForward<kWideNormLanes>, NormBackward<simt::kWarp>,
               NormBackward<kWideNormLanes>>
    norm_kernels;

const Exported<RotateHalves<true>, RotateHalves<false>, RotateHalvesBackward<true>,
               RotateHalvesBackward<false>, ForEachCell<RotateNeighbours>>
    rotary_kernels;

const Exported<ForEachCell<EmbedToken>, ForEach<ListTokenIds>, ForEachCell<SumCarriedTokens>,
               ForEachCell<AddTokenRuns>, CrossEntropy<simt::kWarp>,
               CrossEntropy<kWideLogitThreads>, ForEachCell<ScatterScored>>
    vocabulary_kernels;

}  // namespace turnout::cuda
