#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "core/integers.h"

namespace turnout {

/// How weights are held in a file. No kernel computes in f16.
enum class StoredType : std::uint8_t { f32, bf16, f16 };

struct StoredTypeNames {
  StoredType type;
  std::string_view ours, safetensors, torch;
};

constexpr std::array<StoredTypeNames, 3> kStoredTypes{
    {{StoredType::f32, "f32", "F32", "float32"},
     {StoredType::bf16, "bf16", "BF16", "bfloat16"},
     {StoredType::f16, "f16", "F16", "float16"}}};

constexpr const StoredTypeNames& names_of(StoredType type) {
  return kStoredTypes[static_cast<int>(type)];
}
constexpr std::string_view name_of(StoredType type) { return names_of(type).ours; }
constexpr Index size_of(StoredType type) { return type == StoredType::f32 ? 4 : 2; }

/// Finds a type by our name for it, or by that of safetensors.
constexpr std::optional<StoredType> stored_type_named(std::string_view name) {
  for (const StoredTypeNames& each : kStoredTypes) {
    if (name == each.ours || name == each.safetensors) return each.type;
  }
  return std::nullopt;
}

}  // namespace turnout
