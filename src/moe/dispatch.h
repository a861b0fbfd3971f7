#pragma once

#include "kernels/experts.h"

namespace turnout {

/// With both absent, every token goes to one expert: a dense layer.
struct Routes {
  Tensor chosen{};   // i64 [tokens, top_k]
  Tensor weights{};  // f32 [tokens, top_k]
};

/// Sorts routes by expert, and makes room in `saved` for the pre-activations of `save_factor` times
/// as many rows as balanced routing would bring.
ExpertBatch dispatch(Context& context, Arena& saved, const Tensor& input, const Routes& routes,
                     Index experts, Index width, double save_factor);

}  // namespace turnout
