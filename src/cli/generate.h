#pragma once

#include "core/integers.h"
#include "turnout/turnout.h"

namespace turnout::cli {

struct GenerateRequest {
  GenerateOptions options{};
  std::string prompts{};  // A file, or "-" for JSON lines on standard input.
  std::vector<std::string> columns{};
  std::optional<Index> max_len{};  // The positions that a chat on a terminal has room for.
};

/// Prints a continuation, a JSON line for each of `prompts`, or the replies of a chat.
void print_generation(GenerateRequest request);

}  // namespace turnout::cli
