#include "data/find_files.h"

#include <glob.h>

#include <algorithm>
#include <span>

#include "core/error.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

// A name that exists is taken as it is, even if it has brackets or stars.
std::vector<Path> matches_of(const std::string& pattern) {
  std::error_code unreadable;
  if (fs::exists(pattern, unreadable)) return {pattern};
  // Megatron's users give the prefix.
  if (fs::exists(pattern + ".idx", unreadable)) return {pattern + ".idx"};
  glob_t found{};
  std::vector<Path> matches;
  if (glob(pattern.c_str(), GLOB_NOSORT | GLOB_TILDE, nullptr, &found) == 0) {
    matches.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  return matches;
}

// A run's folder has an empty metrics.jsonl from the moment that it is locked.
bool is_run_folder(const Path& path) {
  std::error_code absent;
  const auto logged = fs::file_size(path / "metrics.jsonl", absent);
  return !absent && (logged == 0 || fs::exists(path / "run.json", absent));
}

void add_files_in(const Path& path, int depth, std::vector<Path>& files) {
  constexpr int kDeepest = 32;
  std::error_code error;
  if (!fs::is_directory(path, error)) return files.push_back(path);
  require(depth < kDeepest, "{}: folders nest too deeply; is there a loop of links?",
          path.string());
  const fs::directory_iterator entries(path, error);
  require(!error, "{}: cannot list it ({}); check its permissions", path.string(), error.message());
  for (const auto& entry : entries) {
    if (entry.path().filename().string().starts_with('.') || is_run_folder(entry)) continue;
    add_files_in(entry, depth + 1, files);
  }
}

}  // namespace

std::vector<Path> find_files(const std::vector<std::string>& patterns, std::string_view setting) {
  std::vector<Path> files;
  for (const std::string& pattern : patterns) {
    require(pattern.find("**") == std::string::npos,
            "{}: '**' in {} is not supported; name the folder, which is read with its subfolders",
            setting, pattern);
    const auto before = std::ssize(files);
    for (const Path& match : matches_of(pattern)) add_files_in(match, 0, files);
    require(std::ssize(files) > before, "{}: no file is found at {}; check the path", setting,
            pattern);
    for (Path& file : std::span(files).subspan(before)) {
      if (file.extension() == ".idx") file.replace_extension(".bin");
    }
    std::sort(files.begin() + before, files.end());
    files.erase(std::unique(files.begin() + before, files.end()), files.end());
  }
  return files;
}

}  // namespace turnout
