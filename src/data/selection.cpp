#include "data/selection.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "data/find_files.h"
#include "data/splits.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

void append(std::vector<Path>& files, const std::vector<Path>& more) {
  files.insert(files.end(), more.begin(), more.end());
}

std::string listed(const std::vector<Path>& files, const Path& folder) {
  constexpr std::size_t kMostNamed = 3;
  std::vector<std::string> names;
  for (const Path& file : std::span(files).first(std::min(files.size(), kMostNamed)))
    names.push_back(file.lexically_relative(folder));
  return fmt::format(
      "{}{}", fmt::join(names, ", "),
      files.size() > kMostNamed ? fmt::format(" and {} more", files.size() - kMostNamed) : "");
}

// A file or a glob says itself what is wanted. Runs from the first release took all of a folder.
FolderSplits splits_of(const std::string& pattern, std::string_view setting, int rules) {
  const std::vector<Path> files = find_files({pattern}, setting);
  std::error_code unreadable;
  if (rules > 1 && fs::is_directory(pattern, unreadable)) return FolderSplits::of(pattern, files);
  return {.train = files, .validation = {}, .test = {}, .others = {}};
}

std::vector<Path> select_for_validation(const DataConfig& config, const Log& log) {
  std::vector<Path> files;
  for (const std::string& pattern : config.paths.validation) {
    const FolderSplits splits = splits_of(pattern, "val_data", config.rules);
    if (config.rules == 1) {
      append(files, splits.train);
    } else if (splits.validation.empty()) {
      append(files, select_for_scoring({pattern}, "val_data", log));
    } else {
      log.info("val_data: of {}, validating on {}", pattern, listed(splits.validation, pattern));
      append(files, splits.validation);
    }
  }
  return files;
}

// Moves the validated files out of what a folder or a glob gave, unless nothing would be left.
void move_out(std::vector<Path>& files, const std::set<Path>& validated, std::vector<Path>& to) {
  std::vector<Path> kept, moved;
  for (const Path& file : files)
    (validated.contains(fs::weakly_canonical(file)) ? moved : kept).push_back(file);
  if (kept.empty()) return;
  files = kept;
  append(to, moved);
}

}  // namespace

DataFiles select_for_training(const DataConfig& config, const Log& log) {
  DataFiles files{{}, select_for_validation(config, log)};
  const bool takes_validation = config.paths.validation.empty() && !config.holds_out_fraction;
  std::set<Path> validated;
  for (const Path& file : files.validation) validated.insert(fs::weakly_canonical(file));
  for (const std::string& pattern : config.paths.training) {
    auto [train, validation, test, left] = splits_of(pattern, "data", config.rules);
    require(!train.empty(),
            "data: {} has no training split, only {}; name a file to train on it all the same",
            pattern, listed(validation.empty() ? test : validation, pattern));
    if (config.rules > 1 && !validated.empty()) move_out(train, validated, test);
    if (!takes_validation) append(test, std::exchange(validation, {}));
    left.insert(left.begin(), test.begin(), test.end());
    if (!left.empty() || !validation.empty()) {
      std::error_code unreadable;
      const Path folder =
          fs::is_directory(pattern, unreadable) ? Path(pattern) : Path(pattern).parent_path();
      log.info("data: of {}, training on {}{}{}", pattern, listed(train, folder),
               validation.empty() ? "" : "; validating on " + listed(validation, folder),
               left.empty() ? "" : "; leaving out " + listed(left, folder));
    }
    append(files.validation, validation);
    if (files.sources.empty() || !config.paths.weights.empty()) files.sources.emplace_back();
    append(files.sources.back(), train);
  }
  return files;
}

std::vector<Path> select_for_scoring(const std::vector<std::string>& patterns,
                                     std::string_view setting, const Log& log) {
  std::vector<Path> files;
  for (const std::string& pattern : patterns) {
    const auto [train, validation, test, others] = splits_of(pattern, setting, kLatestDataVersion);
    std::vector<Path> firsts;
    for (const std::vector<Path>* split : {&train, &validation, &test}) {
      if (!split->empty()) firsts.push_back(split->front());
      append(files, *split);
    }
    require(firsts.size() == 1, "{}: {} has several splits ({}); name the files to score", setting,
            pattern, listed(firsts, pattern));
    if (!others.empty())
      log.info("{}: of {}, leaving out {}", setting, pattern, listed(others, pattern));
  }
  return files;
}

void require_out_apart_from_data(const std::string& out, const DataPaths& paths) {
  const Path folder = fs::weakly_canonical(fs::absolute(out) / ".");
  for (const auto* patterns : {&paths.training, &paths.validation}) {
    for (const std::string& pattern : *patterns) {
      std::error_code unreadable;
      const Path glob = fs::weakly_canonical(fs::absolute(pattern), unreadable);
      bool is_read = fs::equivalent(pattern, folder, unreadable);
      for (const char* own : {"run.json", "metrics.jsonl", "base_folder", "checkpoints"})
        is_read |= fnmatch(glob.c_str(), (folder / own).c_str(), FNM_PATHNAME) == 0;
      require(!is_read,
              "out: the run's own files in {} would be read as data ({}); choose another out", out,
              pattern);
    }
  }
}

}  // namespace turnout
