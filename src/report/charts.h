#pragma once

#include "report/history.h"

// Pieces of HTML that need no script and no other file.

namespace turnout {

/// Makes any text safe between tags and within quotes.
std::string escape_html(std::string_view text);

struct Line {
  std::string label;
  std::vector<Point> points;
  bool has_dots = false;
};

/// An SVG with steps along the bottom.
std::string line_chart(const std::vector<Line>& lines, Index steps, bool starts_at_zero);

/// An image of [column][row] multiples of an even load: blue below 1 and red above.
std::string heat_map(const History::Loads& columns, std::string_view label, Index height);
std::string heat_legend();

}  // namespace turnout
