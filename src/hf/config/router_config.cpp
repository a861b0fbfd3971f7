#include "hf/config/router_config.h"

#include "io/format_version.h"

namespace turnout {
namespace {

constexpr int kRouterVersion = 1;

}  // namespace

RouterConfig RouterConfig::read(const Json& stored, const RouterSettings& of_family,
                                RouterSite site, bool has_normalize_key, const Path& origin) {
  const RouterSite usual = site;
  RouterSettings settings = stored.is_null() ? of_family : RouterSettings();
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
      add_router_setting(settings, name, text, prefix);
    }
    site.has_bias = stored["has_bias"];
    site.normalize = stored["normalize"].get<bool>();
  }
  if (site.experts == 0) return {{}, site, {}};
  return {settings,
          site,
          RouterOptions::resolve(settings, site, prefix),
          of_family,
          RouterOptions::resolve(of_family, usual, prefix),
          has_normalize_key};
}

void RouterConfig::override_with(const RouterSettings& given, bool needs_bias) {
  if (site.experts == 0) {
    require(given.empty() && !needs_bias, "router.{} is set, but the model has no MoE layer",
            given.empty() ? "bias_rate" : given.begin()->first);
    return;
  }
  for (const auto& [name, dependent] : {std::pair("capacity_factor", "eval_capacity_factor"),
                                        {"groups", "top_groups"},
                                        {"groups", "group_best"}}) {
    if (given.contains(name)) settings.erase(dependent);
  }
  for (const auto& [name, value] : given) settings[name] = value;
  site.has_bias = site.has_bias || needs_bias;
  options = RouterOptions::resolve(settings, site, "router.");
}

std::vector<std::string> RouterConfig::foreign_settings() const {
  const RoutingOptions& gate = options.evaluation;
  const RoutingOptions& usual = family_options.evaluation;
  const auto grouping = [](const RoutingOptions& of) {
    return of.top_groups < of.groups ? std::tuple(of.groups, of.top_groups, of.group_best)
                                     : std::tuple<Index, Index, Index>();
  };
  std::vector<std::string> names;
  for (const auto& [is_foreign, name] :
       {std::pair(gate.score != usual.score, "score"),
        {gate.scale != usual.scale, "scale"},
        {grouping(gate) != grouping(usual), "groups"},
        {!has_normalize_key && gate.normalize != usual.normalize, "normalize"},
        {!std::isinf(gate.capacity_factor),
         settings.contains("eval_capacity_factor") ? "eval_capacity_factor" : "capacity_factor"},
        {gate.force != RoutingOptions::Force::none, "force"},
        {options.has_bias != family_options.has_bias, "bias_rate"},
        {options.shared_width != family_options.shared_width, "shared_width"},
        {options.residual && family_options.shared_width > 0, "residual"}}) {
    if (is_foreign) names.push_back(std::string("router.") + name);
  }
  return names;
}

Json RouterConfig::to_json() const {
  RouterSettings kept = settings;
  for (const RouterSetting& setting : router_settings_of(kept)) {
    if (setting.is_for_training) kept.erase(setting.name);
  }
  return {{kFormatVersionKey, kRouterVersion},
          {"settings", kept},
          {"has_bias", options.has_bias},
          {"normalize", options.evaluation.normalize}};
}

}  // namespace turnout
