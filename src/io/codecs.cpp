#include "io/codecs.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>
#include <map>
#include <optional>

#include "core/error.h"
#include "io/text.h"

namespace turnout {

void Codec::read_or_refuse(std::string_view name, const std::string& text) const {
  const std::string expected = read(text);
  require(expected.empty(), "{} is '{:.80}'; it must be {}", name, text, expected);
}

namespace codec {
namespace {

// Takes a number from the front of `text`.
template <class Number>
std::optional<Number> take(std::string_view& text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || !std::isfinite(value)) return std::nullopt;
  text.remove_prefix(end - text.data());
  return value;
}

template <class Number>
std::optional<Number> number(std::string_view text) {
  const auto value = take<Number>(text);
  return text.empty() ? value : std::nullopt;
}

std::optional<double> with_unit(std::string_view text, const std::map<std::string, double>& units) {
  const auto amount = take<double>(text);
  if (text.starts_with(' ')) text.remove_prefix(1);
  const auto unit = units.find(lowercase(text));
  if (!amount || *amount <= 0 || unit == units.end()) return std::nullopt;
  return *amount * unit->second;
}

std::optional<double> clock_time(std::string_view text) {
  double seconds = 0;
  for (int field = 0; field < 3; ++field) {
    const auto value = take<unsigned>(text);
    if (!value || (field < 2 ? !text.starts_with(':') : !text.empty())) return std::nullopt;
    text.remove_prefix(field < 2 ? 1 : 0);
    seconds = seconds * 60 + *value;
  }
  return seconds > 0 ? std::optional(seconds) : std::nullopt;
}

std::optional<bool> truth(const std::string& text) {
  const std::string word = lowercase(text);
  return word == "true" || word == "false" ? std::optional(word == "true") : std::nullopt;
}

// `parse` returns the value that a text stands for, or nothing if it is bad.
template <class Value, class Parse>
Codec make(Field<Value> target, std::string expected, const Parse& parse) {
  return {[target, expected = std::move(expected), parse](const std::string& text) {
            const std::optional<Value> value = parse(text);
            if (value) target.set(*value);
            return value ? std::string() : expected;
          },
          [target] {
            const std::optional<Value> value = target.get();
            return value ? fmt::format("{}", *value) : "";
          }};
}

template <class Value, class Parse>
Codec list_of(std::vector<Value>& target, const char* expected, const Parse& parse) {
  return {[&target, expected, parse](const std::string& text) {
            for (std::size_t at = 0; at <= text.size();) {
              const std::size_t end = std::min(text.find(',', at), text.size());
              std::string_view word = std::string_view(text).substr(at, end - at);
              while (word.starts_with(' ')) word.remove_prefix(1);
              const std::optional<Value> value = parse(word);
              if (!value) return expected;
              target.push_back(*value);
              at = end + 1;
            }
            return "";
          },
          [&target] { return fmt::format("{}", fmt::join(target, ",")); }, true};
}

}  // namespace

Codec integer(Field<Index> target, Index lowest, Index highest) {
  return make(target, fmt::format("a whole number from {} to {}", lowest, highest),
              [=](const std::string& text) {
                const auto value = number<Index>(text);
                return value && *value >= lowest && *value <= highest ? value : std::nullopt;
              });
}

Codec real(Field<double> target, double lowest, double limit) {
  return make(target, fmt::format("a number that is at least {} and below {}", lowest, limit),
              [=](const std::string& text) {
                const auto value = number<double>(text);
                return value && *value >= lowest && *value < limit ? value : std::nullopt;
              });
}

// A smaller number would underflow in f32.
Codec positive(Field<double> target, double limit) { return real(target, 1e-30, limit); }

Codec real_or_infinite(Field<double> target) {
  return make(target, "a number, or inf", [](const std::string& text) {
    return text == "inf" ? std::optional<double>(INFINITY) : number<double>(text);
  });
}

Codec positive_or_infinite(Field<double> target) {
  return make(target, "a number above 0, or inf", [](const std::string& text) {
    const auto value = text == "inf" ? std::optional<double>(INFINITY) : number<double>(text);
    return value && *value > 0 ? value : std::nullopt;
  });
}

Codec flag(Field<bool> target) {
  Codec codec = make(target, "true or false", truth);
  codec.is_flag = true;
  return codec;
}

Codec flag_or_auto(std::optional<bool>& target) {
  return {[&target](const std::string& text) {
            target = truth(text);
            return target || text == "auto" ? "" : "true, false or auto";
          },
          [&target] { return target ? fmt::format("{}", *target) : "auto"; }, false, true};
}

Codec flag_or_path(std::string& target, const std::string& extension, const std::string& if_true) {
  return {[=, &target](const std::string& text) -> std::string {
            if (const auto is_on = truth(text)) {
              target = *is_on ? if_true : "";
              return "";
            }
            return text.ends_with(extension) ? path(target).read(text)
                                             : "true, false or a path that ends in " + extension;
          },
          [&target] { return target; }, false, true};
}

Codec integers(std::vector<Index>& target) {
  Codec codec = list_of(target, "whole numbers, as in 3,3,2, or auto",
                        [](std::string_view word) { return number<unsigned>(word); });
  codec.read = [&target, read = codec.read](const std::string& text) {
    return text == "auto" && target.empty() ? "" : read(text);
  };
  return codec;
}

Codec strings(std::vector<std::string>& target) {
  return list_of(target, "names, as in a,b", [](std::string_view word) {
    return word.empty() ? std::nullopt : std::optional(std::string(word));
  });
}

Codec positives(std::vector<double>& target) {
  return list_of(target, "positive numbers, as in 3,1", [](std::string_view word) {
    const auto value = number<double>(word);
    return value > 1e-30 && value < 1e30 ? value : std::nullopt;
  });
}

Codec date(Field<std::string> target) {
  return make(target, "a date, as in 2025-01-31",
              [](const std::string& text) -> std::optional<std::string> {
                if (text.size() != 10 || text[4] != '-' || text[7] != '-') return std::nullopt;
                const auto part = [&](std::size_t at, std::size_t size) {
                  return number<unsigned>(text.substr(at, size)).value_or(0);
                };
                const auto day = std::chrono::year(static_cast<int>(part(0, 4))) /
                                 std::chrono::month(part(5, 2)) / std::chrono::day(part(8, 2));
                return day.ok() && part(0, 4) > 0 ? std::optional(text) : std::nullopt;
              });
}

Codec path(Field<std::string> target) {
  return make(target, "a path", [](const std::string& text) {
    const bool usable = !text.empty() && text.find('\0') == std::string::npos;
    // The shell leaves the ~ in --out=~/run alone, and so does a run file.
    const char* home = text.starts_with("~/") ? std::getenv("HOME") : nullptr;
    return usable ? std::optional(home != nullptr ? home + text.substr(1) : text) : std::nullopt;
  });
}

Codec paths(std::vector<std::string>& target) {
  return {[&target](const std::string& text) { return path(target.emplace_back()).read(text); },
          [&target] { return fmt::format("{}", fmt::join(target, ", ")); }, true};
}

Codec choice(Field<std::string> target, const std::vector<std::string>& choices) {
  return make(target, fmt::format("one of {}", fmt::join(choices, ", ")),
              [=](const std::string& text) {
                return std::ranges::count(choices, text) > 0 ? std::optional(text) : std::nullopt;
              });
}

Codec float_type(Field<DType> target) {
  return one_of<DType>(target, {{"bf16", DType::bf16}, {"f32", DType::f32}}, "bf16 or f32");
}

Codec stored_type(Field<StoredType> target) {
  return {[target](const std::string& text) {
            const std::optional<StoredType> type = stored_type_named(text);
            if (type) target.set(*type);
            return type ? "" : "bf16, f16 or f32";
          },
          [target] { return std::string(target.get() ? name_of(*target.get()) : ""); }};
}

Codec duration(Field<double> target) {
  return make(target, "a time such as 90s, 45m, 2h or 1:30:00", [](const std::string& text) {
    if (text.find(':') != std::string::npos) return clock_time(text);
    return with_unit(text, {{"", 1}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}, {"d", 86400}});
  });
}

Codec size(Field<Index> target) {
  return make(target, "a size such as 500MB or 8GiB", [](const std::string& text) {
    const auto bytes = with_unit(text, {{"", 1},
                                        {"b", 1},
                                        {"kb", 1e3},
                                        {"mb", 1e6},
                                        {"gb", 1e9},
                                        {"tb", 1e12},
                                        {"kib", 0x1p10},
                                        {"mib", 0x1p20},
                                        {"gib", 0x1p30},
                                        {"tib", 0x1p40}});
    return bytes && *bytes < 0x1p62 ? std::optional(static_cast<Index>(*bytes)) : std::nullopt;
  });
}

Codec speed(Field<double> target) {
  return make(target, "a speed such as 100Gbit or 12GB, a second", [](const std::string& text) {
    return with_unit(text, {{"kbit", 1e3 / 8},
                            {"mbit", 1e6 / 8},
                            {"gbit", 1e9 / 8},
                            {"mb", 1e6},
                            {"gb", 1e9},
                            {"mib", 0x1p20},
                            {"gib", 0x1p30}});
  });
}

}  // namespace codec
}  // namespace turnout
