// Reading settings from TOML.

#include <fmt/ranges.h>

// Some of toml++'s assertions fail on bad input, just before it reports that properly. Under NDEBUG
// it would have clang assume them.
#pragma push_macro("NDEBUG")
#undef NDEBUG
#define TOML_ASSERT(condition) static_assert(true)
#include <toml++/toml.h>
#pragma pop_macro("NDEBUG")

#include <sstream>

#include "core/error.h"
#include "io/limits.h"
#include "io/plain_text.h"
#include "io/toml_screening.h"
#include "train/options.h"

namespace turnout {
namespace {

// A setting also displaces the file's other way of saying the same thing.
constexpr std::pair<const char*, const char*> kAlternatives[] = {
    {"steps", "epochs"}, {"model", "from"}, {"val_data", "val_fraction"}};

std::string text_of(const toml::node& node, const std::string& name, const std::string& origin) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* whole = node.as_integer()) return std::to_string(whole->get());
  if (const auto* real = node.as_floating_point()) return fmt::format("{}", real->get());
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  if (const auto* date = node.as_date()) return (std::ostringstream() << date->get()).str();
  if (const auto* time = node.as_time()) return (std::ostringstream() << time->get()).str();
  refuse("{}{} must be text, a number, true or false; put it in quotes if it is text", origin,
         name);
}

std::string nested_text_of(const toml::node& node, const std::string& name,
                           const std::string& origin) {
  const auto* list = node.as_array();
  if (list == nullptr) return fmt::format("\"{}\"", text_of(node, name, origin));
  std::vector<std::string> items;
  for (const toml::node& item : *list) items.push_back(nested_text_of(item, name, origin));
  return fmt::format("[{}]", fmt::join(items, ", "));
}

void flatten(const toml::table& table, const std::string& prefix, const Path& file, Index& keys,
             Settings& settings) {
  for (const auto& [key, node] : table) {
    const std::string name = canonical_name(prefix + std::string(key.str()));
    require(++keys <= kMostSettings, "{}: it has more keys than the limit of {}", file.native(),
            kMostSettings);
    require(std::ssize(name) <= kLongestName,
            "{}: the key {:.80}... is longer than the limit of {} bytes", file.native(), name,
            kLongestName);
    if (node.is_table()) {
      flatten(*node.as_table(), name + ".", file, keys, settings);
      continue;
    }
    const std::string origin = fmt::format("{}:{}: ", file.string(), node.source().begin.line);
    Settings values;
    if (name.starts_with(kShardingPrefix)) {
      values.emplace(name, nested_text_of(node, name, origin));
    } else if (const auto* list = node.as_array()) {
      require(!list->empty(), "{}{} is an empty list; remove it", origin, name);
      for (const toml::node& item : *list) values.emplace(name, text_of(item, name, origin));
    } else {
      values.emplace(name, text_of(node, name, origin));
    }
    parse_options(values, origin);  // Checked here, where the line is known.
    settings.merge(values);
  }
}

}  // namespace

Settings read_settings(const std::filesystem::path& run_file) {
  const std::string text = read_file(run_file, kConfigLimits.bytes);
  require_plain_text(text, run_file);
  screen_toml(text, run_file);
  Settings settings;
  Index keys = 0;
  try {
    flatten(toml::parse(text), "", run_file, keys, settings);
  } catch (const toml::parse_error& error) {
    refuse("{}:{}: this is not valid TOML ({}); mend that line", run_file.string(),
           error.source().begin.line, error.description());
  }
  parse_options(settings, run_file.string() + ": ");
  return settings;
}

Settings settings_over_file(const std::filesystem::path& run_file, Settings given) {
  parse_options(given);
  Settings settings = run_file.empty() ? Settings() : read_settings(run_file);
  for (const auto& [given_name, value] : given) {
    const std::string name = canonical_name(given_name);
    settings.erase(name);
    for (const auto& [first, second] : kAlternatives) {
      if (name == first) settings.erase(second);
      if (name == second) settings.erase(first);
    }
  }
  settings.merge(given);
  return settings;
}

}  // namespace turnout
