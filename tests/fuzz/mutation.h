#pragma once

#include <random>
#include <string>

namespace turnout::testing {

/// Puts an awkward value in place of one of the input's: after a key in JSON or TOML, and as an
/// integer in binary. Changes of single bytes would seldom leave the syntax whole.
std::string with_odd_value(std::string input, std::minstd_rand& random);

}  // namespace turnout::testing
