#pragma once

#include "core/error.h"
#include "io/json.h"

namespace turnout {

constexpr const char* kFormatVersionKey = "format_version";

/// A file is from a later release. It is not damaged, so it must not be skipped or replaced.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

inline void check_format_version(const Json& stored, int latest, const Path& file) {
  const Json version = stored.value(kFormatVersionKey, Json());
  require(
      version.is_number_unsigned() && version != 0,
      "{}: it has no {}, so it is damaged or not turnout's; restore it, or choose another folder",
      file.string(), kFormatVersionKey);
  if (!is_integer_within(version, 1, latest)) {
    throw NewerFormat(
        fmt::format("{}: its {} is {}, and this turnout reads up to {}; upgrade turnout",
                    file.string(), kFormatVersionKey, version.dump(), latest));
  }
}

}  // namespace turnout
