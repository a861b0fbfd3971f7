#include "schedule/drawing.h"

#include <fmt/format.h>

#include <array>
#include "io/text.h"

namespace turnout {
namespace {

constexpr double kLeft = 64, kWidth = 1000, kTop = 34, kRow = 44, kBar = 26;

struct Colour {
  const char *label, *even_chunk, *odd_chunk;
};

// One for each phase of a pass, and then one for transfers.
constexpr std::array<Colour, 5> kColours{{{"forward", "#8ec1ee", "#4f95d6"},
                                          {"recompute", "#d3c1ec", "#b096d8"},
                                          {"input gradient", "#9ed9a3", "#5cb767"},
                                          {"weight gradient", "#f4d680", "#e0b43c"},
                                          {"sending", "#d9604c", "#d9604c"}}};

std::string rectangle(double x, double y, double width, double height, std::string_view fill) {
  return fmt::format(R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="{}" fill="{}"/>)"
                     "\n",
                     x, y, width, height, fill);
}

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="{}">{}</text>)"
                     "\n",
                     x, y, anchor, text);
}

struct Bar {
  Action action;
  Interval time;
};

// Joins neighbours that would look alike.
std::vector<Bar> bars_of(const Schedule& schedule, const std::vector<Interval>& times) {
  std::vector<Bar> bars;
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    if (!schedule[i].belongs_to_pass()) continue;
    Action action = schedule[i];
    action.node = {};
    if (times[i].end == times[i].start) continue;
    if (bars.empty() || bars.back().action != action || bars.back().time.end < times[i].start) {
      bars.push_back({action, times[i]});
    }
    bars.back().time.end = times[i].end;
  }
  return bars;
}

}  // namespace

std::string draw_schedules(const std::vector<Schedule>& schedules, const Simulation& simulation) {
  const double bottom = kTop + kRow * static_cast<double>(schedules.size());
  std::string svg = fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {}" )"
                                R"(font-family="sans-serif" font-size="11">)"
                                "\n",
                                kLeft + kWidth + 12, bottom + 20) +
                    rectangle(0, 0, kLeft + kWidth + 12, bottom + 20, "white");
  for (double x = kLeft; const Colour& colour : kColours) {
    svg += rectangle(x, 10, 12, 12, colour.even_chunk) + label(x + 17, 20, "start", colour.label);
    x += 120;
  }
  svg += label(kLeft + kWidth, 20, "end", "numbers are micro-batches; odd chunks are darker");

  const double scale = kWidth / simulation.seconds;
  for (std::size_t stage = 0; stage < schedules.size(); ++stage) {
    const double y = kTop + kRow * static_cast<double>(stage);
    svg += label(kLeft - 8, y + 17, "end", fmt::format("stage {}", stage)) +
           rectangle(kLeft, y, kWidth, kBar, "#f0f0f0");
    for (const auto& [action, time] : bars_of(schedules[stage], simulation.stages[stage].actions)) {
      const Colour& colour = kColours[static_cast<int>(action.phase)];
      const double x = kLeft + scale * time.start;
      const double width = scale * (time.end - time.start);
      svg += rectangle(x, y, width, kBar,
                       action.chunk % 2 == 0 ? colour.even_chunk : colour.odd_chunk);
      const std::string number = std::to_string(action.microbatch);
      if (width > 7.0 * static_cast<double>(number.size())) {
        svg += label(x + width / 2, y + 17, "middle", number);
      }
    }
    for (const auto& [start, end] : simulation.stages[stage].transfers) {
      svg += rectangle(kLeft + scale * start, y + kBar + 2, scale * (end - start), 6,
                       kColours.back().even_chunk);
    }
  }
  return svg + label(kLeft, bottom + 8, "start", "0") +
         label(kLeft + kWidth, bottom + 8, "end", format_figure(simulation.seconds) + " s") +
         "</svg>\n";
}

}  // namespace turnout
