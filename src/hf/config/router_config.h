#pragma once

#include "io/json.h"
#include "nn/moe/router_options.h"

namespace turnout {

/// A model's router, which may be one that its family in transformers cannot express.
struct RouterConfig {
  /// Where config.json keeps such a router.
  static constexpr const char* kKey = "turnout_router";

  RouterSettings settings;
  RouterSite site;
  RouterOptions options;
  // What the family's own keys say.
  RouterSettings of_family{};
  RouterOptions family_options{};
  bool has_normalize_key = true;

  /// `stored` is what kKey held, or null.
  static RouterConfig read(const Json& stored, const RouterSettings& of_family, RouterSite site,
                           bool has_normalize_key, const Path& origin);

  /// Lays a run's settings over the model's own.
  void override_with(const RouterSettings& given, bool needs_bias);

  /// The settings for which transformers would compute something else. Empty if there are none.
  std::vector<std::string> foreign_settings() const;
  /// What kKey should hold.
  Json to_json() const;
};

}  // namespace turnout
