#pragma once

#include "schedule/simulator.h"

namespace turnout {

/// An SVG of a simulated step: for each stage, what it computes, above what its link sends.
std::string draw_schedules(const std::vector<Schedule>& schedules, const Simulation& simulation);

}  // namespace turnout
