#include "io/toml_screening.h"

#include <algorithm>

#include "core/error.h"
#include "io/limits.h"
#include "io/plain_text.h"

namespace turnout {
namespace {

bool is_ascii(char letter) { return static_cast<unsigned char>(letter) <= 0x7f; }

// Of the string that `text` starts with, quotes included. `fault` gets a place in it, and a cause.
template <class Fault>
std::size_t string_length(std::string_view text, const Fault& fault) {
  const char quote = text.front();
  const bool is_long = text.starts_with(std::string(3, quote));
  const std::string_view mark = text.substr(0, is_long ? 3 : 1);
  std::size_t at = mark.size();
  for (; at < text.size() && !text.substr(at).starts_with(mark); ++at) {
    if (!is_long && text[at] == '\n') fault(at, "this is not valid TOML; close the line's quotes");
    if (quote != '"' || text[at] != '\\') continue;
    const std::size_t next = text.find_first_not_of(" \t\r\n", ++at);
    if (is_long && next != std::string_view::npos && !is_ascii(text[next]))
      fault(next, "only ASCII may follow a backslash; write the text on one line");
  }
  // A long string may end in quotes of its own.
  return is_long ? text.find_first_not_of(quote, at) : at + 1;
}

}  // namespace

void screen_toml(std::string_view text, const Path& source) {
  const char* start = text.data();
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  Index values = 0, brackets = 0, dots = 0;
  const auto fault = [&](std::size_t at, std::string_view cause) {
    refuse("{}:{}: {}", source.string(), 1 + std::count(start, text.data() + at, '\n'), cause);
  };
  while (!text.empty()) {
    const char letter = text.front();
    if (!is_ascii(letter))
      fault(0, "outside quotes TOML allows only ASCII; retype any curly quote or odd space");
    const auto is_any = [letter](std::string_view letters) {
      return letters.find(letter) != std::string_view::npos;
    };
    values += is_any(",=.[{") ? 1 : 0;
    brackets += is_any("[{") ? 1 : is_any("]}") ? -1 : 0;
    dots = letter == '.' ? dots + 1 : is_any(",=\n") ? 0 : dots;
    require(brackets + dots <= kDeepestNesting,
            "{}: it nests deeper than the limit of {}; is it the right file?", source.native(),
            kDeepestNesting);
    require(values <= kConfigLimits.values,
            "{}: it has more values than the limit of {}; is it the right file?", source.native(),
            kConfigLimits.values);
    const std::size_t length = letter == '#'   ? text.find('\n')
                               : is_any("\"'") ? string_length(text, fault)
                                               : 1;
    text.remove_prefix(std::min(length, text.size()));
  }
}

}  // namespace turnout
