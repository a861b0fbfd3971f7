#pragma once

#include "nn/moe/router_settings.h"

namespace turnout {

/// What the layer itself says about its router.
struct RouterShape {
  Index experts = 0, top_k = 0;
  bool has_bias = false;
  std::optional<bool> normalize{};  // It applies if there is no preset.
  float divisor_epsilon = 0;
};

/// A router with every option decided.
struct RouterOptions {
  RoutingOptions training, evaluation;
  float jitter = 0;
  bool has_bias = false;
  Index shared_width = 0;
  bool residual = false;

  /// Takes what is not given from the preset, and refuses what cannot work. `prefix` goes before
  /// names in messages.
  static RouterOptions resolve(const RouterSettings& settings, const RouterShape& shape,
                               const std::string& prefix);
  /// Whether every route's weight is 1, so that the language loss cannot train the router.
  bool has_constant_weights() const { return training.top_k == 1 && training.normalize; }
};

}  // namespace turnout
