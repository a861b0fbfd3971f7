#pragma once

#include <string>
#include <string_view>

#include "io/json.h"

// Python writes a bare Infinity or NaN into a config, which is not JSON. They pass through the JSON
// library as marked strings, and are written back as they came.

namespace turnout {

std::string quote_non_finite(std::string_view text);
std::string unquote_non_finite(std::string text);

/// Whether it is such an Infinity, or transformers 5's {"__float__": "Infinity"}.
bool is_infinity(const Json& value);

}  // namespace turnout
