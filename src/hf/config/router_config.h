#pragma once

#include "io/json.h"
#include "nn/moe/router_options.h"

namespace turnout {

/// The router that a family's own keys describe, which is the one that transformers computes.
struct FamilyRouter {
  static constexpr const char* kNormalizeKey = "norm_topk_prob";

  RouterSettings settings{};
  bool has_bias = false, normalize = false;
  float divisor_epsilon = 0;
  bool has_normalize_key = false;  // If so, a saved config can express either choice.
};

/// A model's router, which may be one that its family in transformers cannot express.
struct RouterConfig {
  /// Where config.json keeps such a router.
  static constexpr const char* kKey = "turnout_router";

  RouterSettings settings{};
  RouterShape shape{};
  RouterOptions options{};
  RouterOptions family_options{};
  bool has_normalize_key = true;

  /// `stored` is what kKey held, or null. `experts` is 0 if no layer has a router.
  static RouterConfig read(const Json& stored, const FamilyRouter& family, Index experts,
                           Index top_k, const Path& origin);
  void override_with(const RouterSettings& given, bool needs_bias);
  /// The settings for which transformers would compute something else. Empty if there are none.
  std::vector<std::string> unsupported_by_transformers() const;
  /// What kKey should hold.
  Json to_json() const;
};

}  // namespace turnout
