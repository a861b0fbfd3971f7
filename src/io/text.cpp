#include "io/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

namespace turnout {
namespace {

// Levenshtein distance: the fewest insertions, deletions and substitutions.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= to.size(); ++j) {
      const std::size_t substituted = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, substituted}));
    }
  }
  return row.back();
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  for (const unsigned char letter : text) {
    // In UTF-8 the C1 controls are 0xc2 and then 0x80 to 0x9f.
    const bool ends_c1 = shown.ends_with('\xc2') && letter >= 0x80 && letter < 0xa0;
    if (ends_c1) shown.pop_back();
    const bool is_c0 = (letter < ' ' && letter != '\n' && letter != '\t') || letter == 127;
    shown += is_c0 || ends_c1 ? '?' : static_cast<char>(letter);
  }
  return shown;
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::optional<std::string_view> nearest_word(std::string_view word,
                                             std::span<const std::string_view> candidates) {
  const std::string lower = lowercase(word.substr(0, 100));
  const auto last_part = [](std::string_view name) { return name.substr(name.rfind('.') + 1); };
  std::optional<std::string_view> best;
  std::size_t best_distance = std::max<std::size_t>(2, lower.size() / 3) + 1;
  for (const std::string_view candidate : candidates) {
    // "lr" is near "optimizer.lr", and "batch_size" is near "batch".
    const std::string_view stem = last_part(candidate);
    const bool contains = stem.size() > 3 && last_part(lower).find(stem) != std::string_view::npos;
    const std::size_t distance =
        std::min({edit_distance(lower, candidate), 2 * edit_distance(last_part(lower), stem) + 1,
                  contains ? 2 : best_distance});
    if (distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

std::string format_figure(double value, int digits) {
  if (value == 0 || !std::isfinite(value)) return fmt::format("{}", value);
  const int exponent = static_cast<int>(std::floor(std::log10(std::abs(value))));
  std::string text = fmt::format("{:.{}f}", value, std::max(digits - 1 - exponent, 0));
  if (text.find('.') != std::string::npos) text.erase(text.find_last_not_of('0') + 1);
  if (text.ends_with('.')) text.pop_back();
  return text;
}

std::string format_bytes(Index bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, kUnits[unit]);
}

std::string format_duration(double seconds) {
  const long long whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace turnout
