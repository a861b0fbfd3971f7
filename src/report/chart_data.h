#pragma once

#include "io/json.h"
#include "report/history.h"

namespace turnout {

/// Each expert's load in a window of token counts, as a multiple of the balanced load:
///   load[e] = counts[e] / mean(counts)
std::vector<double> relative_loads(const StepWindow& counts);

/// What page.js draws of one run. It holds only numbers, so no text of the user's reaches a script.
/// A window is [first step, last step, value], and loads are whole percentages of the balanced
/// load.
///   steps:  the last step that was logged
///   curves: for each metric, windows whose value is its mean
///   layers: for each MoE layer, its number (`layer`), windows whose value is the largest load
///           (`busiest`), and windows whose value is every load, [experts] (`experts`)
Json chart_data(const History& history, bool with_layers);

}  // namespace turnout
