#pragma once

#include <map>
#include <optional>
#include "io/codecs.h"
#include "ops/routing_options.h"

// The router's settings as users name them. The trainer's table, a saved config.json and the Python
// package all take them from here.

namespace turnout {

/// The settings that were given. `RouterOptions::resolve` decides the rest.
struct RouterSettings {
  std::optional<RoutingOptions::Preset> preset{};
  std::optional<RoutingOptions::Score> score{};
  std::optional<bool> normalize{}, normalize_after_drop{};
  std::optional<double> scale{};
  std::optional<Index> groups{}, top_groups{}, group_best{};
  std::optional<double> capacity_factor{}, eval_capacity_factor{};
  std::optional<Index> min_capacity{};
  std::optional<RoutingOptions::DropPolicy> drop_policy{};
  std::optional<RoutingOptions::BalanceLoss> balance_loss{};
  std::optional<RoutingOptions::Noise> noise{};
  std::optional<double> noise_scale{}, jitter{};
  std::optional<RoutingOptions::Force> force{};
  std::optional<Index> shared_width{};
  std::optional<bool> residual{};

  /// Refuses an unknown name or a bad value. `prefix` goes before names in messages.
  void parse(const std::string& name, const std::string& value, const std::string& prefix);
  /// The settings that are set, as text by name.
  std::map<std::string, std::string> to_text() const;
  /// Takes each setting that `other` has, and drops those that depended on its old value.
  void override_with(const RouterSettings& other);
  /// Without the settings that act only in training, on which a saved model does not depend.
  RouterSettings for_inference() const;
};

/// One row of the table, bound to one member of a RouterSettings.
struct RouterSetting {
  std::string name;
  Codec codec;
  std::string_view help;
  std::string_view default_text;  // It applies where neither a preset nor the model has another.
  /// Copies that member from other settings, if it is set there.
  std::function<void(const RouterSettings&)> take_from;
};

std::vector<RouterSetting> router_table(RouterSettings& target);

}  // namespace turnout
