#pragma once

#include <optional>
#include <set>

#include "data/token_file.h"

namespace turnout {

/// Each record is identified by its token count and the hash of its tokens, so duplicates match.
using RecordSet = std::set<std::pair<Index, std::uint64_t>>;

/// Empty for a file that was not prepared from records.
RecordSet records_in(const TokenFile& file);

/// Whole records with about `fraction` of the tokens: those with the lowest hashes, so their place
/// in the files makes no difference. Nothing if some file has no records, or if they are documents
/// too long for that share.
std::optional<RecordSet> choose_records(const std::vector<TokenFile>& files, double fraction);

struct RecordSplit {
  std::vector<TokenFile> training, held_out;
  Index held_out_records = 0;
};

RecordSplit split_records(const std::vector<TokenFile>& files, const RecordSet& held_out);

}  // namespace turnout
