#pragma once

#include <fmt/format.h>
#include <functional>
#include <string>
#include <string_view>
#include "turnout/log.h"

namespace turnout {

/// Where messages for the user go, a line at a time. The default one discards them.
class Log {
 public:
  using Sink = std::function<void(LogLevel, std::string_view)>;

  Log() = default;
  explicit Log(Sink sink) : sink_(std::move(sink)) {}
  /// For a callback that takes no level, and so gets each line as `with_level` words it.
  static Log of_lines(std::function<void(std::string_view)> callback);

  void write(LogLevel level, std::string_view message) const {
    if (sink_) sink_(level, message);
  }
  template <class... Args>
  void info(fmt::format_string<Args...> message, Args&&... args) const {
    write(LogLevel::info, fmt::format(message, std::forward<Args>(args)...));
  }
  template <class... Args>
  void warning(fmt::format_string<Args...> message, Args&&... args) const {
    write(LogLevel::warning, fmt::format(message, std::forward<Args>(args)...));
  }

 private:
  Sink sink_;
};

/// The message as a terminal shows it, where a warning starts with "warning: ".
std::string with_level(LogLevel level, std::string_view message);

}  // namespace turnout
