#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

// What TRL, transformers, PEFT and axolotl call things. Such a name is answered and never accepted,
// since few mean exactly what ours do.

namespace turnout {

/// What to do in place of setting `name`, if it is one of theirs.
std::optional<std::string> answer_foreign_name(std::string_view name);

/// Sentences that sort several names by what becomes of them here, each after a space.
std::string summarize_foreign_names(std::span<const std::string> names);

}  // namespace turnout
