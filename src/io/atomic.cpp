#include "io/atomic.h"

#include <vector>

#include "core/system.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = ".partial-";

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

void replace_folder(Communicator& comm, const Path& path, FunctionRef<void(const Path&)> fill) {
  const Path staging = partial_path(path);
  on_leader(comm, "saving", [&] {
    fs::remove_all(staging);
    if (fs::create_directories(path.parent_path())) sync_folder(path.parent_path().parent_path());
    fs::create_directory(staging);
  });
  try {
    fill(staging);
    on_leader(comm, "saving", [&] { sync_folder(staging); });
  } catch (...) {
    if (comm.leads()) remove_quietly(staging);
    throw;
  }
  on_leader(comm, "saving", [&] {
    if (!fs::exists(path) || !exchange_paths(staging, path)) {
      remove_folder(path);
      fs::rename(staging, path);
    }
    sync_folder(path.parent_path());
    fs::remove_all(staging);
  });
}

void remove_folder(const Path& path) {
  if (!fs::exists(path)) return;
  const Path leaving = partial_path(path, "-removed");
  fs::remove_all(leaving);
  fs::rename(path, leaving);
  fs::remove_all(leaving);
}

void remove_partial_entries(const Path& folder, std::string_view ending) {
  if (!fs::is_directory(folder)) return;
  for (const auto& entry : std::vector<Path>(fs::directory_iterator(folder), {})) {
    const std::string name = entry.filename();
    if (name.starts_with(kPrefix) && name.ends_with(ending)) fs::remove_all(entry);
  }
}

}  // namespace turnout
