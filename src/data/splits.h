#pragma once

#include <vector>

#include "io/files.h"

namespace turnout {

/// Read as bytes, such a file would train the model on its punctuation.
bool needs_parsing(const Path& path);

/// A folder's files, by what they are for. docs/data.md gives the rules.
struct FolderSplits {
  std::vector<Path> train, validation, test;
  std::vector<Path> others;  // A data set's card, licence and bookkeeping.

  /// `files` are all that is below `folder`. Refuses a folder whose names leave a doubt.
  static FolderSplits of(const Path& folder, const std::vector<Path>& files);
};

}  // namespace turnout
