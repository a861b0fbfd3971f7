#pragma once

#include <nlohmann/json.hpp>

#include "io/files.h"

namespace turnout {

using Json = nlohmann::json;

/// Parses one JSON object. A repeated key, or nesting past 64 levels, is refused.
Json parse_json_object(std::string_view text, const Path& source);
/// Of at most 256 MiB.
Json read_json_object(const Path& path);

/// Indented, with a final newline. Bytes that are not UTF-8 become U+FFFD.
std::string format_json(const Json& value);
/// The start of a value, for a message.
std::string excerpt(const Json& value);

}  // namespace turnout
