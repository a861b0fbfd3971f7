#pragma once

#include <functional>
#include <string_view>

namespace turnout {

/// Takes notices and warnings for the user, a line at a time.
using Notify = std::function<void(std::string_view)>;

}  // namespace turnout
