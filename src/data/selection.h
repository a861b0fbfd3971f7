#pragma once

#include "core/log.h"
#include "data/config.h"
#include "io/files.h"

// Which files the settings `data` and `val_data` stand for. Each function says what it leaves out.

namespace turnout {

struct DataFiles {
  std::vector<std::vector<Path>> sources;  // One, unless they are blended by weight.
  std::vector<Path> validation;            // Those of `val_data`, or else of `data`'s folders.
};

DataFiles select_for_training(const DataConfig& config, const Log& log);

/// Every file that the patterns name. Refuses a folder that has several splits.
std::vector<Path> select_for_scoring(const std::vector<std::string>& patterns,
                                     std::string_view setting, const Log& log);

/// Refuses an `out` whose files a resume would take for data.
void require_out_apart_from_data(const std::string& out, const DataPaths& paths);

}  // namespace turnout
