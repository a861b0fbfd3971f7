#pragma once

#include <optional>
#include <string>

#include "backend/gpus.h"
#include "io/codecs.h"

namespace turnout {

/// The `device` setting: auto, cpu, or a kind of GPU with or without an index.
struct DeviceSetting {
  bool is_auto = true;
  std::optional<GpuKind> gpu{};
  std::optional<int> index{};

  static std::optional<DeviceSetting> parse(const std::string& text);
  std::string to_string() const;
};

Codec device_codec(DeviceSetting& target);

}  // namespace turnout
