#pragma once

#include "planner/devices.h"

// A choice of layout in the user's words: the settings that give it, and why it was taken.

namespace turnout {

/// The settings that a run records of its layout, as text.
std::map<std::string, std::string> layout_settings(const LayoutChoice& choice);

/// Flags that give exactly this choice, when added to the settings of `config`.
std::string layout_flags(const LayoutChoice& choice, const PlannerConfig& config);

/// Says what the planner chose and why, and warns if that changes the objective. It says nothing if
/// there was no choice.
void log_choice(const PlacedRun& placed, const PlannerConfig& config, const Log& log);

}  // namespace turnout
