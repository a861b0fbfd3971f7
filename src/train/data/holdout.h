#pragma once

#include <optional>

#include "io/token_file.h"

namespace turnout {

struct RecordSplit {
  std::vector<TokenFile> training, held_out;
};

/// Holds out whole records, with about `fraction` of the tokens: those whose tokens have the lowest
/// hashes. So their place in the files makes no difference, and equal records stay together.
/// Nothing if some file has no records, or if they are documents too long for that share.
std::optional<RecordSplit> hold_out_records(const std::vector<TokenFile>& files, double fraction);

}  // namespace turnout
