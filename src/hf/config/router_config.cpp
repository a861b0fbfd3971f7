#include "hf/config/router_config.h"

#include "io/format_version.h"

namespace turnout {
namespace {

constexpr int kRouterVersion = 1;

}  // namespace

RouterConfig RouterConfig::read(const Json& stored, const FamilyRouter& family, Index experts,
                                Index top_k, const Path& origin) {
  const RouterShape family_shape{experts, top_k, family.has_bias, family.normalize,
                                 family.divisor_epsilon};
  RouterShape shape = family_shape;
  RouterSettings settings = stored.is_null() ? family.settings : RouterSettings();
  const std::string prefix = fmt::format("{}: {}.settings.", origin.string(), kKey);
  if (!stored.is_null()) {
    const auto check = [&](bool holds) {
      require(holds, "{}: its {} is damaged; restore it", origin.string(), kKey);
    };
    check(stored.is_object());
    check_format_version(stored, kRouterVersion, origin);
    const Json texts = stored.value("settings", Json());
    check(stored.size() == 4 && texts.is_object());
    for (const char* key : {"has_bias", "normalize"}) check(stored.value(key, Json()).is_boolean());
    for (const auto& [name, text] : texts.items()) {
      check(text.is_string());
      settings.parse(name, text, prefix);
    }
    shape.has_bias = stored["has_bias"];
    shape.normalize = stored["normalize"].get<bool>();
  }
  if (shape.experts == 0) return {{}, shape, {}};
  return {settings, shape, RouterOptions::resolve(settings, shape, prefix),
          RouterOptions::resolve(family.settings, family_shape, prefix), family.has_normalize_key};
}

void RouterConfig::override_with(const RouterSettings& given, bool needs_bias) {
  if (shape.experts == 0) {
    const auto texts = given.to_text();
    require(texts.empty() && !needs_bias, "router.{} is set, but the model has no MoE layer",
            texts.empty() ? "bias_rate" : texts.begin()->first);
    return;
  }
  settings.override_with(given);
  shape.has_bias = shape.has_bias || needs_bias;
  options = RouterOptions::resolve(settings, shape, "router.");
}

std::vector<std::string> RouterConfig::unsupported_by_transformers() const {
  const RoutingOptions& own = options.evaluation;
  const RoutingOptions& family = family_options.evaluation;
  const auto grouping = [](const RoutingOptions& of) {
    return of.top_groups < of.groups ? std::tuple(of.groups, of.top_groups, of.group_best)
                                     : std::tuple<Index, Index, Index>();
  };
  std::vector<std::string> names;
  for (const auto& [is_foreign, name] :
       {std::pair(own.score != family.score, "score"),
        {own.scale != family.scale, "scale"},
        {grouping(own) != grouping(family), "groups"},
        {!has_normalize_key && own.normalize != family.normalize, "normalize"},
        {!std::isinf(own.capacity_factor),
         settings.eval_capacity_factor ? "eval_capacity_factor" : "capacity_factor"},
        {own.force != RoutingOptions::Force::none, "force"},
        {options.has_bias != family_options.has_bias, "bias_rate"},
        {options.shared_width != family_options.shared_width, "shared_width"},
        {options.residual && family_options.shared_width > 0, "residual"}}) {
    if (is_foreign) names.push_back(std::string("router.") + name);
  }
  return names;
}

Json RouterConfig::to_json() const {
  return {{kFormatVersionKey, kRouterVersion},
          {"settings", settings.for_inference().to_text()},
          {"has_bias", options.has_bias},
          {"normalize", options.evaluation.normalize}};
}

}  // namespace turnout
