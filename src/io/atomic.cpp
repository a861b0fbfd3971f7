#include "io/atomic.h"

#include <fnmatch.h>

#include <vector>

#include <optional>
#include "core/error.h"
#include "core/system.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = ".partial-", kRemoved = "-removed", kReplaced = "-replaced";

Path partial_path(const Path& path, std::string_view suffix = "") {
  return path.parent_path() / std::string(kPrefix).append(path.filename()).append(suffix);
}

// If the disk is full, the space must be given back.
void remove_quietly(const Path& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

void replace_file_by(const Path& path, FunctionRef<void(const Path&)> write) {
  const Path staging = partial_path(path);
  try {
    write(staging);
    fs::rename(staging, path);
  } catch (...) {
    remove_quietly(staging);
    throw;
  }
  sync_folder(path.parent_path());
}

// Where two paths cannot be exchanged, as on NFS, the old folder steps aside for a moment.
void undo_replacing(const Path& path) {
  const Path old = partial_path(path, kReplaced);
  if (fs::exists(old) && !fs::exists(path)) fs::rename(old, path);
  fs::remove_all(old);
}

void move_entries(const Path& from, const Path& to) {
  const std::vector<Path> entries(fs::directory_iterator(from), {});
  for (const Path& entry : entries) {
    require(!fs::exists(fs::symlink_status(to / entry.filename())),
            "out: {} appeared while the folder was being written; choose another out",
            (to / entry.filename()).string());
  }
  for (const Path& entry : entries) fs::rename(entry, to / entry.filename());
  sync_folder(to);
}

}  // namespace

void replace_file(const Path& path, std::string_view bytes) {
  replace_file_by(path, [&](const Path& staging) { write_file(staging, bytes); });
}

void replace_file_by_copy(const Path& path, const Path& source) {
  replace_file_by(path, [&](const Path& staging) {
    fs::copy_file(source, staging, fs::copy_options::overwrite_existing);
    OutputFile(staging, OutputFile::Mode::append).sync();
  });
}

FolderReplacement::FolderReplacement(Path target)
    : target_(std::move(target)), staging_(partial_path(target_)) {}

void FolderReplacement::begin() const {
  const Path parent = target_.parent_path();
  undo_replacing(target_);
  fs::remove_all(staging_);
  if (fs::create_directories(parent)) sync_folder(parent.parent_path());
  fs::create_directory(staging_);
}

void FolderReplacement::seal() const { sync_folder(staging_); }

void FolderReplacement::commit() const {
  const Path old = partial_path(target_, kReplaced);
  if (fs::exists(target_) && !exchange_paths(staging_, target_)) fs::rename(target_, old);
  if (!fs::exists(target_)) fs::rename(staging_, target_);
  sync_folder(target_.parent_path());
  fs::remove_all(staging_);
  fs::remove_all(old);
}

void FolderReplacement::abandon() const { remove_quietly(staging_); }

void create_folder(const Path& path, FunctionRef<void(const Path&)> fill) {
  const auto require_unused = [&] {
    require(!fs::exists(path) || (fs::is_directory(path) && fs::is_empty(path)),
            "out: {} exists, and is not an empty folder; remove it, or choose another out",
            path.string());
  };
  require_unused();
  const Path work = partial_path(path), staging = work / "new";
  fs::create_directories(work);
  std::optional<OutputFile> lock(std::in_place, work / "lock", OutputFile::Mode::append);
  require(try_lock(lock->descriptor()) != Lock::held_by_another,
          "out: another process is writing {}; wait for it, or choose another out", path.string());
  const auto clean_up = [&] {
    remove_quietly(staging);
    remove_quietly(work / "lock");
    lock.reset();
    std::error_code in_use;
    fs::remove(work, in_use);
  };
  try {
    require_unused();
    fs::remove_all(staging);
    fs::create_directory(staging);
    fill(staging);
    sync_folder(staging);
    std::error_code has_files;  // The rename also fails onto a mount point.
    fs::rename(staging, path, has_files);
    if (has_files) move_entries(staging, path);
    sync_folder(path.parent_path());
  } catch (...) {
    clean_up();
    throw;
  }
  clean_up();
}

Path unused_name(Path wanted) {
  while (fs::exists(wanted)) wanted += "-again";
  return wanted;
}

void remove_folder(const Path& path) {
  if (!fs::exists(path)) return;
  const Path leaving = partial_path(path, kRemoved);
  fs::remove_all(leaving);
  fs::rename(path, leaving);
  fs::remove_all(leaving);
}

void recover_from_crash(const Path& folder, const std::string& targets) {
  if (!fs::is_directory(folder)) return;
  for (const auto& entry : std::vector<Path>(fs::directory_iterator(folder), {})) {
    std::string target = entry.filename();
    if (!target.starts_with(kPrefix)) continue;
    target.erase(0, kPrefix.size());
    for (const std::string_view suffix : {kRemoved, kReplaced}) {
      if (target.ends_with(suffix)) target.resize(target.size() - suffix.size());
    }
    if (fnmatch(targets.c_str(), target.c_str(), 0) != 0) continue;
    undo_replacing(folder / target);
    fs::remove_all(entry);
  }
}

}  // namespace turnout
