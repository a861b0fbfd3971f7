// Reading settings from TOML.

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>
#include <toml.hpp>

#include "core/error.h"
#include "io/limits.h"
#include "io/plain_text.h"
#include "settings/table.h"
#include "settings/unknown_names.h"

// toml11 would recover from an error and look for more, and in 4.4 that never ends if it meets a
// comment. The first error is all that we report.
template <>
void toml::detail::context<toml::type_config>::report_error(error_info error) {
  throw syntax_error("", {std::move(error)});
}

namespace turnout {
namespace {

using Toml = toml::value;

// A setting also displaces the file's other way of saying the same thing.
constexpr std::pair<const char*, const char*> kAlternatives[] = {
    {"steps", "epochs"}, {"model", "from"}, {"val_data", "val_fraction"}};

// The parser recurses into each bracket, and a table's destructor into each part of a dotted key.
// Counting them wherever they stand bounds both.
constexpr Index kMostBytes = Index{1} << 20, kMostBrackets = 512, kMostDots = Index{1} << 14;

void require_few(std::string_view text, std::string_view marks, Index most, const Path& file) {
  require(std::ranges::count_if(text, [&](char c) { return marks.find(c) != marks.npos; }) <= most,
          "{}: it has more of '{}' than the limit of {}; name many files by a folder or a glob",
          file.native(), marks, most);
}

std::string text_of(const Toml& node, const std::string& name, const std::string& origin) {
  if (node.is_string()) return node.as_string();
  if (node.is_integer()) return std::to_string(node.as_integer());
  if (node.is_floating()) return fmt::format("{}", node.as_floating());
  if (node.is_boolean()) return node.as_boolean() ? "true" : "false";
  if (node.is_local_date()) return (std::ostringstream() << node.as_local_date()).str();
  if (node.is_local_time()) return (std::ostringstream() << node.as_local_time()).str();
  refuse("{}{} must be text, a number, true or false; put it in quotes if it is text", origin,
         name);
}

std::string nested_text_of(const Toml& node, const std::string& name, const std::string& origin) {
  if (!node.is_array()) return fmt::format("\"{}\"", text_of(node, name, origin));
  std::vector<std::string> items;
  for (const Toml& item : node.as_array()) items.push_back(nested_text_of(item, name, origin));
  return fmt::format("[{}]", fmt::join(items, ", "));
}

void flatten(const toml::table& table, const std::string& prefix, const Path& file, Index& keys,
             Settings& settings) {
  for (const auto& [key, node] : table) {
    const std::string name = canonical_name(prefix + key);
    require(++keys <= kMostSettings, "{}: it has more keys than the limit of {}", file.native(),
            kMostSettings);
    require(std::ssize(name) <= kLongestName,
            "{}: the key {:.80}... is longer than the limit of {} bytes", file.native(), name,
            kLongestName);
    if (node.is_table()) {
      flatten(node.as_table(), name + ".", file, keys, settings);
      continue;
    }
    const std::string origin =
        fmt::format("{}:{}: ", file.string(), node.location().first_line_number());
    require_settings({&name, 1}, origin);  // A wrong name matters more than its value's form.
    Settings values;
    if (name.starts_with(kShardingPrefix)) {
      values.emplace(name, nested_text_of(node, name, origin));
    } else if (node.is_array()) {
      require(!node.as_array().empty(), "{}{} is an empty list; remove it", origin, name);
      for (const Toml& item : node.as_array()) values.emplace(name, text_of(item, name, origin));
    } else {
      values.emplace(name, text_of(node, name, origin));
    }
    parse_settings(values, origin);  // Checked here, where the line is known.
    settings.merge(values);
  }
}

}  // namespace

Settings read_settings(const std::filesystem::path& run_file) {
  const std::string text = read_file(run_file, kMostBytes);
  require_plain_text(text, run_file);
  if (is_yaml(run_file)) refuse_yaml(run_file, text);
  require_few(text, "[{", kMostBrackets, run_file);
  require_few(text, ".", kMostDots, run_file);
  Settings settings;
  Index keys = 0;
  try {
    flatten(toml::parse_str(text).as_table(), "", run_file, keys, settings);
  } catch (const toml::syntax_error& errors) {
    const toml::error_info& error = errors.errors().front();
    // A title starts with the name of the parser's function.
    const std::string& title = error.title();
    const std::size_t cause = title.starts_with("toml::") ? title.find(' ') + 1 : 0;
    refuse("{}:{}: this is not valid TOML ({}); fix that line", run_file.string(),
           error.locations().empty() ? 1 : error.locations().front().first.first_line_number(),
           title.substr(cause));
  }
  parse_settings(settings, run_file.string() + ": ");
  return settings;
}

Settings settings_over_file(const std::filesystem::path& run_file, Settings given) {
  parse_settings(given);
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
