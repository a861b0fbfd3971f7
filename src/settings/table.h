#pragma once

#include "settings/given.h"

namespace turnout {

/// What a resume does when a setting differs from the run's.
enum class OnResume : std::uint8_t {
  refuse,
  log,
  log_and_resolve,  // As `log`, and its default is decided again on each resume.
  ignore,           // It belongs to the process, not to the run.
  compare_content,  // A path may move; what it holds may not change.
};

/// One row of the table: a setting's name and text form, bound to a member of one GivenSettings.
struct Setting {
  struct Section {
    std::string_view title;
    bool implies_training = false;  // Given one of its settings, eval looks for that run.
  };

  std::string name;
  OnResume on_resume;
  Codec codec;
  std::string_view help;
  std::string_view default_text{};  // In words, where a new GivenSettings does not show it.
  Section section{};

  /// As text, unless it is not set.
  std::optional<std::string> value() const;
};

std::vector<Setting> settings_table(GivenSettings& given);

// These three are false for an unknown name.
/// Whether it is a true-or-false setting.
bool is_flag(const std::string& name);
/// Whether it takes several values.
bool is_list(const std::string& name);
/// Whether only a training command would give it.
bool implies_training(const std::string& name);

/// The value of `trace` that stands for trace.json in `out`.
constexpr const char* kTraceInOut = "true";
/// Each entry of [sharding] is a setting of its own, whose name is this and then its pattern.
constexpr std::string_view kShardingPrefix = "sharding.";
/// The name with dashes as underscores, except in a pattern.
std::string canonical_name(std::string name);

}  // namespace turnout
