#include "io/cache.h"

#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <ctime>
#include <fstream>
#include <optional>

#include "core/clock.h"
#include "core/error.h"
#include "core/interruption.h"
#include "core/system.h"
#include "io/checksum.h"
#include "io/codecs.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kHashDigits = 16;
// An entry in use is touched far more often than this, so one that is older is in no job's use.
constexpr std::chrono::hours kSurelyUnused(24), kForgotten(30 * 24);

// Returns an empty path if there is no place for the cache.
Path cache_folder() {
  for (const auto& [variable, below] : {std::pair("TURNOUT_CACHE", ""),
                                        {"XDG_CACHE_HOME", "turnout"},
                                        {"HOME", ".cache/turnout"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return fs::absolute(Path(value) / below);
  }
  return {};
}

Index cache_limit() {
  constexpr const char* kVariable = "TURNOUT_CACHE_LIMIT";
  Index bytes = Index{20} << 30;
  if (const char* value = std::getenv(kVariable); value != nullptr && *value != 0)
    codec::size(bytes).read_or_refuse(kVariable, value);
  return bytes;
}

void touch(const Path& path) {
  std::error_code read_only;
  fs::last_write_time(path, fs::file_time_type::clock::now(), read_only);
}

// The folder may be one of the user's, so only names that start with a hash are ours.
bool is_cache_entry(const Path& path) {
  const std::string name = path.filename(), rest = name.substr(std::min(name.size(), kHashDigits));
  const auto is_rest = [&](const char* glob) { return fnmatch(glob, rest.c_str(), 0) == 0; };
  return std::min(name.find_first_not_of("0123456789abcdef"), name.size()) == kHashDigits &&
         std::ranges::any_of(
             std::array{".entry", ".hash", ".tokens", ".lock", ".slow", ".partial-*"}, is_rest);
}

Index bytes_in(const Path& entry) {
  std::error_code gone;
  const auto size_of_file = [&](const Path& file) {
    const auto bytes = fs::file_size(file, gone);
    return gone ? 0 : static_cast<Index>(bytes);
  };
  Index bytes = size_of_file(entry);
  for (const auto& file : fs::directory_iterator(entry, gone)) bytes += size_of_file(file);
  return bytes;
}

void evict_least_recently_used(const Path& folder) {
  std::error_code ignored;
  std::vector<std::pair<fs::file_time_type, Path>> entries;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const auto used_at = fs::last_write_time(entry, ignored);
    if (!ignored && is_cache_entry(entry)) entries.emplace_back(used_at, entry);
  }
  std::ranges::sort(entries, std::greater{});
  for (Index room = cache_limit(); const auto& [used_at, entry] : entries) {
    const auto age = fs::file_time_type::clock::now() - used_at;
    room -= bytes_in(entry);
    if (age > (room < 0 ? kSurelyUnused : kForgotten)) fs::remove_all(entry, ignored);
  }
}

// An entry is a folder with one file, which is named after its own hash.
std::optional<Path> intact_file_in(const Path& entry) {
  std::error_code ignored;
  for (const auto& file : fs::directory_iterator(entry, ignored)) {
    if (file.path().stem() == content_hash(file)) return file;
    fs::remove(file, ignored);
  }
  return std::nullopt;
}

// A rename does not replace a folder that has a file, so the first entry to be finished stays.
void fill_entry(const Path& entry, FunctionRef<void(const Path&)> make) {
  const Path staging = Path(entry).replace_extension(
      fmt::format(".partial-{}-{}-{}", host_name(), getpid(),
                  std::hash<std::thread::id>()(std::this_thread::get_id())));
  std::error_code ignored;
  try {
    fs::create_directory(staging);
    const Path made = staging / "new";
    make(made);
    fs::rename(made, staging / (Checksum().add_file(made).hex() += kPreparedExtension));
    fs::rename(staging, entry, ignored);
  } catch (...) {
    fs::remove_all(staging, ignored);
    throw;
  }
  fs::remove_all(staging, ignored);
}

// Whoever holds the lock is this host's only writer, so the rest was left by a killed process.
void remove_partial_entries(const Path& entry) {
  const std::string start = fmt::format("{}.partial-{}-", entry.stem().string(), host_name());
  for (const auto& other : std::vector<Path>(fs::directory_iterator(entry.parent_path()), {})) {
    if (other.filename().string().starts_with(start)) fs::remove_all(other);
  }
}

Path make_entry(const Path& entry, FunctionRef<void(const Path&)> make) {
  const Path folder = entry.parent_path(), lock_path = Path(entry).replace_extension(".lock");
  std::optional<OutputFile> lock;
  try {
    fs::create_directories(folder);
    lock.emplace(lock_path, OutputFile::Mode::append);
  } catch (const std::system_error& error) {
    refuse(
        "cannot keep tokenised data in {} ({}); set TURNOUT_CACHE to a folder that you can write "
        "to",
        folder.string(), error.code().message());
  }
  if (wait_for_lock(lock->descriptor()) == Lock::taken) remove_partial_entries(entry);
  std::optional<Path> file = intact_file_in(entry);
  if (!file) {
    evict_least_recently_used(folder);
    fill_entry(entry, make);
    file = intact_file_in(entry);
  }
  require(file.has_value(), "{}: a new entry of the cache cannot be read back; remove it",
          entry.string());
  std::error_code ignored;
  fs::remove(lock_path, ignored);
  return *file;
}

}  // namespace

std::string remembered_hash(const Path& file, std::string_view kind,
                            FunctionRef<std::string()> compute) {
  constexpr Index kSmallestRemembered = Index{64} << 20;
  // Unlike the time of modification, the time of change cannot be set back. It is coarse, so a file
  // that has just been changed could be changed again without a trace.
  constexpr std::time_t kSettledSeconds = 2;
  const Path folder = cache_folder();
  struct stat status{};
  if (folder.empty() || stat(file.c_str(), &status) != 0 || status.st_size < kSmallestRemembered ||
      std::time(nullptr) - status.st_ctim.tv_sec < kSettledSeconds) {
    return compute();
  }
  const std::string identity = fmt::format(
      "{} {} {} {} {}.{} {}.{}", kind, fs::canonical(file).string(), status.st_ino, status.st_size,
      status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  const Path note = folder / (Checksum().add(identity).hex() + ".hash");
  const auto seal_of = [&](const std::string& hash) {
    return Checksum().add(identity).add(hash).hex();
  };
  // With the lock, ranks that share the cache do not all read the file. Remembering only saves
  // time, so a cache that cannot be written is no error.
  std::error_code read_only;
  fs::create_directories(folder, read_only);
  std::optional<OutputFile> lock;
  if (std::ofstream(note, std::ios::app)) {
    wait_for_lock(lock.emplace(note, OutputFile::Mode::append).descriptor());
  }
  std::string hash, seal;
  if (!(std::ifstream(note) >> hash >> seal) || seal != seal_of(hash)) {
    hash = compute();
    std::ofstream(note) << hash << ' ' << seal_of(hash) << '\n';
  }
  touch(note);
  return hash;
}

std::string content_hash(const Path& file) {
  return remembered_hash(file, "file", [&] { return Checksum().add_file(file).hex(); });
}

Path TokenCache::get(const std::string& key, double deadline, FunctionRef<void(const Path&)> make) {
  const Path folder = cache_folder();
  require(!folder.empty(),
          "there is nowhere to keep tokenised data; set TURNOUT_CACHE to a folder");
  const Path entry = folder / (key + ".entry"), was_abandoned = folder / (key + ".slow");
  keep_fresh(entry);
  if (const auto file = intact_file_in(entry)) return *file;

  std::error_code ignored;
  const bool may_abandon = !fs::exists(was_abandoned, ignored);
  const InterruptionScope in_time([&] { return may_abandon && now() > deadline; });
  try {
    Path file = make_entry(entry, make);
    fs::remove(was_abandoned, ignored);
    return file;
  } catch (const Interrupted&) {
    if (in_time.has_interrupted()) write_file(was_abandoned, "");
    throw;
  }
}

void TokenCache::keep_fresh(const Path& entry) {
  touch(entry);
  const std::scoped_lock lock(mutex_);
  in_use_.push_back(entry);
  if (refresher_.joinable()) return;
  refresher_ = std::jthread([this](const std::stop_token& done) {
    std::condition_variable_any alarm;
    for (std::unique_lock held(mutex_); !done.stop_requested();) {
      alarm.wait_for(held, done, std::chrono::minutes(10), [] { return false; });
      std::ranges::for_each(in_use_, touch);
    }
  });
}

}  // namespace turnout
