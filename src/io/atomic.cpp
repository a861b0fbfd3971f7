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

}  // namespace

void replace_file(const Path& path, std::string_view bytes) {
  write_file(partial_path(path), bytes);
  fs::rename(partial_path(path), path);
  sync_folder(path.parent_path());
}

void replace_file_by_copy(const Path& path, const Path& source) {
  fs::copy_file(source, partial_path(path), fs::copy_options::overwrite_existing);
  OutputFile(partial_path(path), OutputFile::Mode::append).sync();
  fs::rename(partial_path(path), path);
  sync_folder(path.parent_path());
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
    std::error_code ignored;
    if (comm.leads())
      fs::remove_all(staging, ignored);  // If the disk is full, give the space back.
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

void remove_partial_entries(const Path& folder) {
  if (!fs::is_directory(folder)) return;
  for (const auto& entry : std::vector<Path>(fs::directory_iterator(folder), {})) {
    if (entry.filename().string().starts_with(kPrefix)) fs::remove_all(entry);
  }
}

}  // namespace turnout
