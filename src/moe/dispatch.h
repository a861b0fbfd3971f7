#pragma once

#include "kernels/experts.h"

namespace turnout {

/// Sorts routes by expert, and makes room in `saved` for what the experts keep.
/// With `chosen` and `route_weights` absent, every token goes to one expert: a dense layer.
ExpertBatch dispatch(Context& context, Arena& saved, const Tensor& input, const Tensor& chosen,
                     const Tensor& route_weights, Index experts, Index width);

}  // namespace turnout
