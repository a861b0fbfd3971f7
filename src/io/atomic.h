#pragma once

#include "core/function_ref.h"
#include "io/files.h"

// Replacing files and folders so that a crash leaves the old one or the new one, never a mixture.
// Work in progress is named ".partial-NAME", beside its target.

namespace turnout {

void replace_file(const Path& path, std::string_view bytes);
void replace_file_by_copy(const Path& path, const Path& source);

/// Replaces a folder in steps, so that several processes can fill the new one. Only one of
/// them calls anything but `staging`.
class FolderReplacement {
 public:
  explicit FolderReplacement(Path target);

  /// Where the new files are written and synced, between `begin` and `seal`.
  const Path& staging() const { return staging_; }
  void begin() const;
  void seal() const;
  void commit() const;
  /// In place of `commit`: gives back the disk space.
  void abandon() const;

 private:
  Path target_, staging_;
};

/// For a folder that is absent or empty, and that no other process is creating. Whatever is put in
/// it meanwhile is kept.
void create_folder(const Path& path, FunctionRef<void(const Path&)> fill);

/// `wanted`, lengthened until nothing has that name.
Path unused_name(Path wanted);

void remove_folder(const Path& path);

/// Undoes what a crash left of the above, for the targets in `folder` whose names match the glob.
void recover_from_crash(const Path& folder, const std::string& targets);

}  // namespace turnout
