#include "fuzz/mutation.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace turnout::testing {
namespace {

constexpr std::array kOddTexts{"null",     "true",         "false",
                               "[]",       "{}",           "[0]",
                               "[[]]",     "[-1, 0.5]",    R"("")",
                               R"("0")",   R"("..")",      R"("../c")",
                               R"("d/e")", R"("a\u0000")", R"({"../outside": "0000000000000000"})",
                               "0.5",      "1e-30",        "1e30",
                               "1e300",    "-0.0",         "18446744073709551615"};

// A power of two or its neighbour, or minus that.
std::uint64_t odd_integer(std::minstd_rand& random) {
  if (random() % 16 == 0) return INT64_MAX;
  const std::uint64_t power = std::uint64_t{1} << random() % (random() % 2 == 0 ? 64 : 25);
  const std::uint64_t near = power - std::array{0, 0, 1, -1}[random() % 4];
  return random() % 8 == 0 ? -near : near;
}

// Where the value that starts at `at` ends, roughly.
std::size_t value_end(const std::string& text, std::size_t at) {
  for (int depth = 0; at < text.size(); ++at) {
    const char letter = text[at];
    depth += letter == '[' || letter == '{' ? 1 : letter == ']' || letter == '}' ? -1 : 0;
    if (depth < 0 || (depth == 0 && (letter == ',' || letter == '\n'))) break;
  }
  return at;
}

}  // namespace

std::string with_odd_value(std::string input, std::minstd_rand& random) {
  const std::uint64_t integer = odd_integer(random);
  std::vector<std::size_t> starts;
  for (std::size_t at = 0; (at = input.find_first_of(":=[", at)) != std::string::npos;)
    starts.push_back(++at);
  if (starts.empty() || (input.find('\0') != std::string::npos && random() % 4 > 0)) {
    const std::size_t at = random() % (input.size() + 1);
    const std::size_t width = std::min<std::size_t>(random() % 2 == 0 ? 4 : 8, input.size() - at);
    return input.replace(at, width, reinterpret_cast<const char*>(&integer), width);
  }
  const std::size_t at = starts[random() % starts.size()];
  return input.replace(at, value_end(input, at) - at,
                       random() % 2 == 0 ? kOddTexts[random() % kOddTexts.size()]
                                         : std::to_string(static_cast<std::int64_t>(integer)));
}

}  // namespace turnout::testing
