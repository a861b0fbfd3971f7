#pragma once

#include <stdexcept>

#define TURNOUT_API __attribute__((visibility("default")))

namespace turnout {

/// Something the caller supplied is wrong. The message names it and says what to do.
class TURNOUT_API InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace turnout
