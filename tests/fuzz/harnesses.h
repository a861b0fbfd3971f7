#pragma once

#include <span>
#include <string>
#include <vector>

#include "io/files.h"

// Each reader as a function of bytes, for libFuzzer and for the ordinary tests. An input that
// stands for several files has kSeam between them.

namespace turnout::testing {

constexpr std::string_view kSeam = "\n====\n";

struct Harness {
  std::string_view name;
  /// Anything but a return or an InputError is a fault. `folder` is empty.
  void (*read)(std::string_view input, const Path& folder);
  /// Inputs that it accepts.
  std::vector<std::string> (*seeds)();

  /// The message with which the input is refused, or nothing. It makes and removes `folder`.
  std::string refusal_of(std::string_view input, const Path& folder) const;
};

std::span<const Harness> harnesses();

}  // namespace turnout::testing
