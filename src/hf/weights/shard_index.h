#pragma once

#include <map>
#include <set>
#include <string>

#include "io/files.h"

// A folder's tensors are in STEM.safetensors, or else in the shards that its index lists.

namespace turnout {

constexpr std::string_view kWeightsStem = "model";

Path single_file(const Path& folder, std::string_view stem);
Path index_file(const Path& folder, std::string_view stem);

/// Refuses a name that is not of a file beside the index.
std::set<std::string> shards_in_index(const Path& index);
void write_index(const Path& index, const std::map<std::string, std::string>& shard_of_tensor,
                 Index total_bytes);

}  // namespace turnout
