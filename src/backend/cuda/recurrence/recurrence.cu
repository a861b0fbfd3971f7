#include "backend/cuda/export.h"
#include "backend/cuda/recurrence/convolution.h"
#include "backend/cuda/recurrence/scan.h"

namespace turnout::cuda {

const Exported<ForEachCell<Convolve>, ForEachCell<SumTapGradients>, ScanDocuments<false>,
               ScanDocuments<true>>
    recurrence_kernels;

}  // namespace turnout::cuda
