#include "planner/device_setting.h"

#include <fmt/format.h>

#include <charconv>

namespace turnout {

std::optional<DeviceSetting> DeviceSetting::parse(const std::string& text) {
  if (text == "auto" || text == "cpu") return DeviceSetting{text == "auto"};
  for (const GpuKind kind : {GpuKind::cuda, GpuKind::emulator}) {
    if (text == name_of(kind)) return DeviceSetting{false, kind};
    const std::string prefix = fmt::format("{}:", name_of(kind));
    if (!text.starts_with(prefix)) continue;
    std::uint16_t index = 0;
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data() + prefix.size(), end, index);
    if (parsed.ec == std::errc() && parsed.ptr == end) return DeviceSetting{false, kind, index};
  }
  return std::nullopt;
}

std::string DeviceSetting::to_string() const {
  if (!gpu) return is_auto ? "auto" : "cpu";
  return index ? fmt::format("{}:{}", name_of(*gpu), *index) : std::string(name_of(*gpu));
}

Codec device_codec(DeviceSetting& target) {
  const auto read = [&target](const std::string& text) {
    const auto parsed = DeviceSetting::parse(text);
    if (parsed) target = *parsed;
    return std::string(parsed ? "" : "auto, cpu, cuda or cuda:N");
  };
  return {read, [&target] { return target.to_string(); }};
}

}  // namespace turnout
