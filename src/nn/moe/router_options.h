#pragma once

#include <map>
#include <optional>

#include "io/codecs.h"
#include "ops/routing_options.h"

// The router's options as users name them. The trainer, a saved config and Python share this table.

namespace turnout {

/// The options that were given, each as its codec shows it.
using RouterSettings = std::map<std::string, std::string>;

struct RouterSetting {
  std::string name;
  Codec codec;
  std::string_view help;
  std::string_view usual;        // The default, where neither a preset nor the model has another.
  bool is_for_training = false;  // A saved model does not depend on it.
};

/// Each codec reads into `target`.
std::vector<RouterSetting> router_settings_of(RouterSettings& target);

/// Refuses an unknown name or a bad value. `prefix` goes before names in messages.
void add_router_setting(RouterSettings& settings, const std::string& name, const std::string& value,
                        const std::string& prefix);

/// What the layer itself says about its router.
struct RouterSite {
  Index experts = 0, top_k = 0;
  bool has_bias = false;
  std::optional<bool> normalize{};  // Used if there is no preset.
};

struct RouterOptions {
  RoutingOptions training, evaluation;
  float jitter = 0;
  bool has_bias = false;
  Index shared_width = 0;
  bool residual = false;

  /// Fills in from the preset, and refuses what cannot work.
  static RouterOptions resolve(const RouterSettings& settings, const RouterSite& site,
                               const std::string& prefix);

  /// Whether the loss on the output cannot reach the router.
  bool has_constant_weights() const { return training.top_k == 1 && training.normalize; }
};

}  // namespace turnout
