#include "settings/given.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "settings/table.h"
#include "settings/unknown_names.h"

namespace turnout {
namespace {

bool setting_is(const std::string& name, bool (*has_trait)(const Setting&)) {
  GivenSettings unused;
  return std::ranges::any_of(settings_table(unused), [&](const Setting& setting) {
    return setting.name == name && has_trait(setting);
  });
}

}  // namespace

std::optional<std::string> Setting::value() const {
  const std::string text = codec.show();
  return text.empty() ? std::nullopt : std::optional(text);
}

bool is_flag(const std::string& name) {
  return setting_is(name, [](const Setting& setting) { return setting.codec.is_flag; });
}

bool is_list(const std::string& name) {
  return setting_is(name, [](const Setting& setting) { return setting.codec.repeats; });
}

bool implies_training(const std::string& name) {
  return setting_is(name, [](const Setting& setting) { return setting.section.implies_training; });
}

std::string canonical_name(std::string name) {
  if (!name.starts_with(kShardingPrefix)) std::ranges::replace(name, '-', '_');
  return name;
}

GivenSettings parse_settings(const Settings& settings, const std::string& origin) {
  std::vector<std::string> names;
  for (const auto& [name, value] : settings) names.push_back(canonical_name(name));
  require_settings(names, origin);
  GivenSettings given;
  const std::vector<Setting> table = settings_table(given);
  std::set<std::string> seen;
  for (const auto& [given_name, value] : settings) {
    const std::string name = canonical_name(given_name);
    const bool is_pattern = name.starts_with(kShardingPrefix);
    const auto setting = std::ranges::find(table, name, &Setting::name);
    require(seen.insert(name).second || (!is_pattern && setting->codec.repeats),
            "{}{} is given more than one value; keep one", origin, name);
    if (is_pattern) {
      given.parallel.sharding.patterns[name.substr(kShardingPrefix.size())] =
          parse_spec(value, origin + name);
    } else {
      setting->codec.read_or_refuse(origin + name, value);
    }
  }
  const auto exclusive = [&](const char* first, const char* second) {
    require(!seen.contains(first) || !seen.contains(second), "{}{} and {} are both set; keep one",
            origin, first, second);
  };
  exclusive("steps", "epochs");
  exclusive("model", "from");
  if (given.val_fraction > 0) exclusive("val_data", "val_fraction");
  return given;
}

std::map<std::string, std::string> recorded_values(GivenSettings given) {
  std::map<std::string, std::string> values;
  for (const Setting& setting : settings_table(given)) {
    const auto value = setting.value();
    if (value && setting.on_resume != OnResume::ignore) values.emplace(setting.name, *value);
  }
  if (!given.from.empty()) values.erase("model");
  return values;
}

}  // namespace turnout
