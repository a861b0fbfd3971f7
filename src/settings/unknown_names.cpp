#include "settings/unknown_names.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "core/error.h"
#include "io/limits.h"
#include "io/plain_text.h"
#include "io/text.h"
#include "settings/foreign_names.h"
#include "settings/table.h"

namespace turnout {
namespace {

const std::vector<std::string>& setting_names() {
  static const std::vector<std::string> names = [] {
    GivenSettings unused;
    std::vector<std::string> all;
    for (const Setting& setting : settings_table(unused)) all.push_back(setting.name);
    return all;
  }();
  return names;
}

// In their order, and each once.
std::vector<std::string> unknown_among(std::span<const std::string> names) {
  std::vector<std::string> unknown;
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (seen.insert(name).second && !is_setting(name)) unknown.push_back(name);
  }
  return unknown;
}

std::string advice_on(const std::string& name) {
  if (const auto answer = answer_foreign_name(name)) return *answer;
  const std::vector<std::string_view> names(setting_names().begin(), setting_names().end());
  const auto near = nearest_word(name, names);
  return near ? fmt::format("did you mean '{}'?", *near) : "'turnout train --help' lists them";
}

// The plain words that start a line and end in a colon. That is all of YAML that a refusal needs.
std::vector<std::string> top_level_keys(const std::string& yaml) {
  std::vector<std::string> keys;
  std::istringstream lines(
      yaml.substr(yaml.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
  for (std::string line; std::ssize(keys) < kMostSettings && std::getline(lines, line);) {
    const std::size_t end = line.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_");
    if (end > 0 && end < kLongestName && line[end] == ':') keys.push_back(line.substr(0, end));
  }
  return keys;
}

}  // namespace

bool is_setting(const std::string& name) {
  return name.starts_with(kShardingPrefix) || std::ranges::count(setting_names(), name) > 0;
}

void require_settings(std::span<const std::string> names, const std::string& origin) {
  const std::vector<std::string> unknown = unknown_among(names);
  if (unknown.empty()) return;
  std::string advice = advice_on(unknown.front());
  if (unknown.size() > 1) {
    advice += advice.ends_with('?') ? "" : ".";
    advice +=
        " Others are not settings either." + summarize_foreign_names(std::span(unknown).subspan(1));
  }
  refuse("{}unknown setting '{}'; {}", origin, unknown.front(), advice);
}

bool is_yaml(const Path& file) {
  const std::string extension = lowercase(file.extension().native());
  return extension == ".yaml" || extension == ".yml";
}

void refuse_yaml(const Path& file, const std::string& text) {
  refuse(
      "{}: a run file is TOML, not YAML, and has turnout's own names; docs/migrating.md says how "
      "their meanings differ.{}",
      file.string(), summarize_foreign_names(unknown_among(top_level_keys(text))));
}

}  // namespace turnout
