#include "backend/cuda/export.h"
#include "backend/cuda/moe/activation.h"
#include "backend/cuda/moe/expert_bias.h"

namespace turnout::cuda {

const Exported<ActivateRows<Rows>, ActivateRows<WholePackRows>, ActivateRows<SpacedRows>,
               DifferentiateRows<Rows>, DifferentiateRows<SpacedRows>,
               DifferentiateRows<WholePackRows>, ForEachCell<AddExpertBias>>
    activation_kernels;

}  // namespace turnout::cuda
