#include "backend/cuda/attention/sinks.h"
#include "backend/cuda/export.h"

namespace turnout::cuda {

const Exported<ForEachCell<AddSinks>, ForEachCell<SinkGradientTerms>> sink_kernels;

}  // namespace turnout::cuda
