#pragma once

#include <array>

#include "run/run_record.h"

// The folders within a run's that it leaves weights in.

namespace turnout {

constexpr const char* result_name(bool is_adapter) { return is_adapter ? "adapter" : "model"; }
/// The model or adapter with the lowest validation loss.
constexpr const char* kBestName = "best";
constexpr std::array kResultNames{result_name(false), result_name(true), kBestName};

/// The folder's absolute path, which ends in its name.
inline Path exact_folder(const Path& folder) {
  return (std::filesystem::absolute(folder) / "").lexically_normal().parent_path();
}

inline bool is_best_folder(const Path& folder) {
  const Path exact = exact_folder(folder);
  return exact.filename() == kBestName && std::filesystem::is_directory(exact) &&
         std::filesystem::exists(exact.parent_path() / RunRecord::kFile);
}

}  // namespace turnout
