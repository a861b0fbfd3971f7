#include "backend/cuda/export.h"
#include "backend/cuda/moe/activation.h"

namespace turnout::cuda {

const Exported<ActivateRows<Rows>, ActivateRows<WholePackRows>, DifferentiateRows<Rows>,
               DifferentiateRows<WholePackRows>>
    activation_kernels;

}  // namespace turnout::cuda
