#include "cli/setting_arguments.h"

#include <utility>

#include "core/error.h"
#include "io/text.h"
#include "settings/table.h"
#include "settings/unknown_names.h"

namespace turnout::cli {
namespace {

bool is_toml(const std::string& word) { return lowercase(word).ends_with(".toml"); }

// YAML is taken as a run file only to be refused as one.
bool is_run_file(const std::string& word) { return is_toml(word) || is_yaml(word); }

// An unknown flag takes any number of words, so that it is refused for its name, with all the
// others.
bool takes_more(const std::string& name) {
  return !name.empty() && (is_list(name) || !is_setting(name));
}

}  // namespace

Settings settings_from(const std::vector<std::string>& arguments) {
  Settings flags;
  std::string run_file;
  std::string name;  // The flag that takes the next plain word.
  bool needs_value = false;
  const auto close_flag = [&] {
    if (!needs_value) return;
    // Only a true-or-false setting may stand alone.
    if (is_setting(name) && !is_flag(name)) parse_settings({{name, ""}});
    flags.emplace(name, "true");
  };
  for (const std::string& argument : arguments) {
    if (argument.starts_with("--")) {
      close_flag();
      const std::size_t equals = argument.find('=');
      name = canonical_name(argument.substr(2, equals - 2));
      needs_value = equals == std::string::npos;
      if (!needs_value) flags.emplace(name, argument.substr(equals + 1));
    } else if (needs_value || (takes_more(name) && !is_toml(argument))) {
      flags.emplace(name, argument);
      needs_value = false;
    } else {
      require(is_run_file(argument) && run_file.empty(),
              "'{}' is not understood; give one RUN.toml, and settings as in --data=some.txt",
              argument);
      run_file = argument;
    }
  }
  close_flag();
  return settings_over_file(run_file, flags);
}

std::vector<std::string> with_folder_as_model(std::vector<std::string> arguments) {
  if (!arguments.empty() && !arguments[0].starts_with('-') && !is_run_file(arguments[0])) {
    arguments[0].insert(0, "--model=");
  }
  return arguments;
}

std::string describe_settings() {
  GivenSettings defaults;
  std::string text =
      "Settings, as --key=value or in RUN.toml (flags win). Defaults are in brackets, and a "
      "resume\n"
      "must keep those with a *.\n";
  for (std::string_view title; const Setting& setting : settings_table(defaults)) {
    if (std::exchange(title, setting.section.title) != setting.section.title)
      text += fmt::format("\n{}:\n", title);
    const bool is_fixed =
        setting.on_resume == OnResume::refuse || setting.on_resume == OnResume::compare_content;
    const std::string by_default = setting.default_text.empty() ? setting.value().value_or("")
                                                                : std::string(setting.default_text);
    text += fmt::format("  --{}{}{}\n      {}\n", setting.name, is_fixed ? " *" : "",
                        by_default.empty() ? "" : " [" + by_default + "]", setting.help);
  }
  return text;
}

}  // namespace turnout::cli
