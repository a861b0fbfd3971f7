#include "nn/rope.h"
#include <cmath>

namespace turnout {

// The power is taken in f32, as it was when transformers' models were trained.
std::vector<float> RopeSpec::frequencies() const {
  std::vector<float> all;
  for (const double scale : frequency_scales) {
    const float exponent =
        static_cast<float>(all.size()) / static_cast<float>(frequency_scales.size());
    all.push_back(static_cast<float>(scale * (1 / std::pow(static_cast<float>(theta), exponent))));
  }
  return all;
}

}  // namespace turnout
