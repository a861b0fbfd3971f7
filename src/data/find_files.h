#pragma once

#include <string>
#include <vector>

#include "io/files.h"

namespace turnout {

/// The files that paths, folders and glob patterns name. A folder's or pattern's files are sorted,
/// and exclude hidden ones and those of runs. A Megatron pair is given as its .bin.
/// `setting` is for messages.
std::vector<Path> find_files(const std::vector<std::string>& patterns, std::string_view setting);

}  // namespace turnout
