#pragma once

#include <mutex>
#include <thread>
#include <vector>

#include <string_view>
#include "core/function_ref.h"
#include "io/files.h"

// The folder that keeps token files and the hashes of large files. docs/data.md describes it.
// Processes on any number of hosts may share it, with or without locks.

namespace turnout {

/// The extension of token files, in the cache and as `turnout prepare` writes them.
constexpr std::string_view kPreparedExtension = ".tokens";

/// What `compute` gives, which is 16 hex digits that follow from the file's contents and `kind`.
/// For a large file that is computed once, until the system says that the file has changed.
std::string remembered_hash(const Path& file, std::string_view kind,
                            FunctionRef<std::string()> compute);
/// The hash of a file's whole contents.
std::string content_hash(const Path& file);

/// Keeps the entries that it has given from being evicted, for as long as it lives.
class TokenCache {
 public:
  /// The file that is kept under `key`, a hash. If there is none, or it is damaged, `make` writes
  /// it to the path that it is given. `make` is abandoned at `deadline`, on the clock of `now()`,
  /// but only the first time, so that a job that is requeued gets further.
  Path get(const std::string& key, double deadline, FunctionRef<void(const Path&)> make);

 private:
  void keep_fresh(const Path& entry);

  std::mutex mutex_;
  std::vector<Path> in_use_;
  std::jthread refresher_;
};

}  // namespace turnout
