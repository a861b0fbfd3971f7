#pragma once

#include <functional>
#include <vector>

#include "core/tensor.h"

namespace turnout::bench {

struct DenseProduct {
  Tensor left, right, out;  // out = left · right
};

/// Prepares one oneDNN matmul for each product, and returns what runs them all in turn.
/// Returns nothing if oneDNN has only its reference code for them on this processor.
std::function<void()> prepare_onednn(const std::vector<DenseProduct>& products);

}  // namespace turnout::bench
