#pragma once

#include "core/notify.h"
#include "io/files.h"
#include "settings/given.h"

// Which files the settings `data` and `val_data` stand for. Each function says what it leaves out.

namespace turnout {

struct DataFiles {
  std::vector<std::vector<Path>> sources;  // One, unless they are blended by weight.
  std::vector<Path> validation;            // Those of `val_data`, or else of `data`'s folders.
};

DataFiles select_for_training(const Options& options, const Notify& notify);

/// All that the patterns name. Refuses a folder that has several splits.
std::vector<Path> select_for_scoring(const std::vector<std::string>& patterns,
                                     std::string_view setting, const Notify& notify);

/// Refuses an `out` whose files a resume would take for data.
void require_out_apart_from_data(const Options& options);

}  // namespace turnout
