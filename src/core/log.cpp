#include "core/log.h"

namespace turnout {

Log Log::of_lines(std::function<void(std::string_view)> callback) {
  if (!callback) return {};
  return Log([callback = std::move(callback)](LogLevel level, std::string_view message) {
    callback(with_level(level, message));
  });
}

std::string with_level(LogLevel level, std::string_view message) {
  return fmt::format("{}{}", level == LogLevel::warning ? "warning: " : "", message);
}

}  // namespace turnout
