#include "backend/cuda/attention/delta.h"
#include "backend/cuda/attention/plain.h"
#include "backend/cuda/export.h"

namespace turnout::cuda::flash {

const Exported<ListTiles, Delta, PlainForward, PlainQueryGradient, PlainKeyValueGradient<true>,
               PlainKeyValueGradient<false>>
    plain_kernels;

}  // namespace turnout::cuda::flash
