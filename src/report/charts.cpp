#include "report/charts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace turnout {
namespace {

constexpr double kChartWidth = 460, kChartHeight = 230, kLeftMargin = 56, kBottomMargin = 24,
                 kMargin = 12;
// Loads are coloured by their logarithm, from so many times less than even to so many more.
constexpr double kWidestLoad = 8;

// A range that starts and ends on round numbers.
struct ChartAxis {
  double low, high, tick;

  ChartAxis(double least, double most, double smallest_tick = 0) {
    const double span =
        most - least > 1e-9 * std::abs(most) ? most - least : std::max(std::abs(most), 1e-30) / 2;
    const double decade = std::pow(10, std::floor(std::log10(span / 4)));
    const double wanted = span / 4 / decade;
    tick = std::max(decade * (wanted > 5   ? 10
                              : wanted > 2 ? 5
                              : wanted > 1 ? 2
                                           : 1),
                    smallest_tick);
    low = std::floor(least / tick) * tick;
    high = std::max(std::ceil(most / tick) * tick, low + tick);
  }

  double share(double value) const { return (value - low) / (high - low); }

  template <class Visit>
  void for_each_tick(const Visit& visit) const {
    for (int i = 0; i < 12 && low + i * tick < high + tick / 2; ++i) visit(low + i * tick);
  }
};

std::array<std::uint8_t, 3> colour_of(int shade) {
  constexpr std::array<double, 3> kBlue{33, 102, 172}, kWhite{247, 247, 247}, kRed{178, 24, 43};
  const double from_even = shade / 127.5 - 1;
  std::array<std::uint8_t, 3> colour{};
  for (int i = 0; i < 3; ++i)
    colour[i] = static_cast<std::uint8_t>(
        std::lerp(kWhite[i], (from_even < 0 ? kBlue : kRed)[i], std::abs(from_even)));
  return colour;
}

char shade_of(double load) {
  const double level =
      std::log(std::clamp(load, 1 / kWidestLoad, kWidestLoad)) / std::log(kWidestLoad);
  return static_cast<char>(std::lround(127.5 * (level + 1)) & 255);
}

// BMP, with a byte a cell: every browser shows it, and it needs no compressor.
std::string bitmap(const History::Loads& columns) {
  constexpr Index kPixelsAt = 54 + 4 * 256;
  const Index width = std::ssize(columns), height = std::ssize(columns[0]),
              stride = round_up(width, 4);
  std::string bytes = "BM";
  // File size, reserved, offset; header size, sizes, one plane of 8 bits; and six unused fields.
  for (const Index word : std::array<Index, 13>{kPixelsAt + stride * height, 0, kPixelsAt, 40,
                                                width, height, 1 | 8 << 16}) {
    for (int shift = 0; shift < 32; shift += 8) bytes += static_cast<char>(word >> shift);
  }
  for (int shade = 0; shade < 256; ++shade) {
    const auto [red, green, blue] = colour_of(shade);
    bytes += {static_cast<char>(blue), static_cast<char>(green), static_cast<char>(red), '\0'};
  }
  for (Index row = height - 1; row >= 0; --row) {
    for (Index column = 0; column < stride; ++column)
      bytes += column < width ? shade_of(columns[column][row]) : '\0';
  }
  return bytes;
}

std::string base64(std::string_view bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 3) {
    const std::string_view three = bytes.substr(at, 3);
    std::uint32_t bits = 0;
    for (std::size_t i = 0; i < three.size(); ++i)
      bits |= std::uint32_t{static_cast<unsigned char>(three[i])} << (16 - 8 * i);
    for (std::size_t i = 0; i < 4; ++i)
      text += i <= three.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return text;
}

}  // namespace

std::string escape_html(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return safe;
}

std::string line_chart(const std::vector<Line>& lines, Index steps, bool starts_at_zero) {
  double least = starts_at_zero ? 0 : INFINITY, most = -INFINITY;
  for (const Line& line : lines) {
    for (const Point& point : line.points) {
      least = std::min(least, point.value);
      most = std::max(most, point.value);
    }
  }
  const ChartAxis across(0, static_cast<double>(steps), 1), up(least, most);
  const auto x = [&](double step) {
    return std::lerp(kLeftMargin, kChartWidth - 2 * kMargin,
                     step / static_cast<double>(std::max<Index>(steps, 1)));
  };
  const auto y = [&](double value) {
    return std::lerp(kChartHeight - kBottomMargin, kMargin, up.share(value));
  };

  std::string svg =
      fmt::format(R"(<svg viewBox="0 0 {} {}" role="img">)", kChartWidth, kChartHeight);
  up.for_each_tick([&](double value) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4:g}</text>)",
        kLeftMargin, y(value), kChartWidth - 2 * kMargin, kLeftMargin - 6, value);
  });
  across.for_each_tick([&](double step) {
    if (step > static_cast<double>(steps)) return;
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.0f}</text>)", x(step),
                       kChartHeight - 6, step);
  });
  for (int number = 0; const Line& line : lines) {
    std::string path, dots;
    for (const auto& [step, value] : line.points) {
      path += fmt::format("{:.1f},{:.1f} ", x(step), y(value));
      if (!line.has_dots && line.points.size() > 1) continue;
      dots += fmt::format(
          R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>step {:.0f}: {:.5g}</title></circle>)",
          x(step), y(value), step, value);
    }
    svg += fmt::format(
        R"(<g class="line{}"><polyline points="{}"/>{}<text x="{}" y="{}" text-anchor="end">{}</text></g>)",
        number, path, dots, kChartWidth - 2 * kMargin, 2 * kMargin + 15 * number,
        escape_html(line.label));
    ++number;
  }
  return svg + "</svg>";
}

std::string heat_map(const History::Loads& columns, std::string_view label, Index height) {
  return fmt::format(R"(<img class="heat" height="{}" alt="{}" src="data:image/bmp;base64,{}">)",
                     height, escape_html(label), base64(bitmap(columns)));
}

std::string heat_legend() {
  History::Loads scale;
  for (int i = -32; i <= 32; ++i) scale.push_back({std::pow(kWidestLoad, i / 32.0)});
  return fmt::format(
      R"(<div class="legend">{0}<div class="ends"><span>1/{1} or less</span><span>even</span><span>{1}× or more</span></div></div>)",
      heat_map(scale, "The colours of loads", 12), kWidestLoad);
}

}  // namespace turnout
