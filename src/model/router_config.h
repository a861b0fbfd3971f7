#pragma once

#include "io/json.h"
#include "moe/router_options.h"

namespace turnout {

/// A model's router, which may be one that its family in transformers cannot express.
struct RouterConfig {
  /// Where config.json keeps such a router.
  static constexpr const char* kKey = "turnout_router";

  RouterSettings settings;
  RouterSite site;
  RouterOptions options;

  /// `stored` is what kKey held, or null.
  static RouterConfig read(const Json& stored, RouterSite site, const Path& origin);

  /// Lays a run's settings over the model's own.
  void override_with(const RouterSettings& given, bool needs_bias);

  /// The settings for which transformers would compute something else. Empty if there are none.
  std::vector<std::string> foreign_settings() const;
  /// What kKey should hold.
  Json to_json() const;
};

}  // namespace turnout
