#include "io/non_finite.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>

namespace turnout {
namespace {

constexpr std::array<std::string_view, 3> kNonFiniteWords{"Infinity", "-Infinity", "NaN"};

std::string marked(std::string_view word) { return fmt::format(R"("\u0000{}")", word); }

}  // namespace

std::string quote_non_finite(std::string_view text) {
  std::string quoted;
  for (bool is_in_string = false; !text.empty();) {
    const auto* word =
        std::ranges::find_if(kNonFiniteWords, [&](auto each) { return text.starts_with(each); });
    const bool is_word = !is_in_string && word != kNonFiniteWords.end();
    const std::string_view taken = is_word ? *word : text.substr(0, text[0] == '\\' ? 2 : 1);
    if (taken == "\"") is_in_string = !is_in_string;
    is_word ? quoted.append(marked(taken)) : quoted.append(taken);
    text.remove_prefix(taken.size());
  }
  return quoted;
}

std::string unquote_non_finite(std::string text) {
  for (const std::string_view word : kNonFiniteWords) {
    const std::string mark = marked(word);
    for (std::size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at))
      text.replace(at, mark.size(), word);
  }
  return text;
}

bool is_infinity(const Json& value) {
  return value == Json::parse(marked("Infinity")) || value == Json{{"__float__", "Infinity"}};
}

}  // namespace turnout
