#pragma once

#include <nlohmann/json.hpp>

#include "io/files.h"
#include "io/limits.h"

namespace turnout {

using Json = nlohmann::json;

/// Parses one JSON object. A repeated key is refused.
Json parse_json_object(std::string_view text, const Path& source,
                       TextLimits limits = kListingLimits);
Json read_json_object(const Path& path, TextLimits limits = kListingLimits);

/// Whether it is a whole number in that range. Json's own comparisons wrap round above 2^63.
bool is_integer_within(const Json& value, Index lowest, Index highest);

/// Indented, with a final newline. Bytes that are not UTF-8 become U+FFFD.
std::string format_json(const Json& value);
/// The start of a value, for a message.
std::string excerpt(const Json& value);

}  // namespace turnout
