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

std::vector<Path> select_for_validation(const Options& options, const Notify& notify) {
  std::vector<Path> files;
  for (const std::string& pattern : options.val_data) {
    const FolderSplits splits = splits_of(pattern, "val_data", options.circumstances.rules);
    if (options.circumstances.rules == 1) {
      append(files, splits.train);
    } else if (splits.validation.empty()) {
      append(files, select_for_scoring({pattern}, "val_data", notify));
    } else {
      notify(fmt::format("val_data: of {}, validating on {}", pattern,
                         listed(splits.validation, pattern)));
      append(files, splits.validation);
    }
  }
  return files;
}

// Of what a folder or a glob gave, unless nothing would be left.
void move_out(std::vector<Path>& files, const std::set<Path>& validated, std::vector<Path>& to) {
  std::vector<Path> kept, moved;
  for (const Path& file : files)
    (validated.contains(fs::weakly_canonical(file)) ? moved : kept).push_back(file);
  if (kept.empty()) return;
  files = kept;
  append(to, moved);
}

}  // namespace

DataFiles select_for_training(const Options& options, const Notify& notify) {
  DataFiles files{{}, select_for_validation(options, notify)};
  const bool takes_validation = options.val_data.empty() && options.val_fraction <= 0;
  std::set<Path> validated;
  for (const Path& file : files.validation) validated.insert(fs::weakly_canonical(file));
  for (const std::string& pattern : options.data) {
    auto [train, validation, test, left] = splits_of(pattern, "data", options.circumstances.rules);
    require(!train.empty(),
            "data: {} has no training split, only {}; name a file to train on it all the same",
            pattern, listed(validation.empty() ? test : validation, pattern));
    if (options.circumstances.rules > 1 && !validated.empty()) move_out(train, validated, test);
    if (!takes_validation) append(test, std::exchange(validation, {}));
    left.insert(left.begin(), test.begin(), test.end());
    if (!left.empty() || !validation.empty()) {
      std::error_code unreadable;
      const Path folder =
          fs::is_directory(pattern, unreadable) ? Path(pattern) : Path(pattern).parent_path();
      notify(fmt::format("data: of {}, training on {}{}{}", pattern, listed(train, folder),
                         validation.empty() ? "" : "; validating on " + listed(validation, folder),
                         left.empty() ? "" : "; leaving out " + listed(left, folder)));
    }
    append(files.validation, validation);
    if (files.sources.empty() || !options.data_weights.empty()) files.sources.emplace_back();
    append(files.sources.back(), train);
  }
  return files;
}

std::vector<Path> select_for_scoring(const std::vector<std::string>& patterns,
                                     std::string_view setting, const Notify& notify) {
  std::vector<Path> files;
  for (const std::string& pattern : patterns) {
    const auto [train, validation, test, others] = splits_of(pattern, setting, kLatestRules);
    std::vector<Path> firsts;
    for (const std::vector<Path>* split : {&train, &validation, &test}) {
      if (!split->empty()) firsts.push_back(split->front());
      append(files, *split);
    }
    require(firsts.size() == 1, "{}: {} has several splits ({}); name the files to score", setting,
            pattern, listed(firsts, pattern));
    if (!others.empty())
      notify(fmt::format("{}: of {}, leaving out {}", setting, pattern, listed(others, pattern)));
  }
  return files;
}

void require_out_apart_from_data(const Options& options) {
  const Path out = fs::weakly_canonical(fs::absolute(options.out) / ".");
  for (const auto* patterns : {&options.data, &options.val_data}) {
    for (const std::string& pattern : *patterns) {
      std::error_code unreadable;
      const Path glob = fs::weakly_canonical(fs::absolute(pattern), unreadable);
      bool is_read = fs::equivalent(pattern, out, unreadable);
      for (const char* own : {"run.json", "metrics.jsonl", "base_folder", "checkpoints"})
        is_read |= fnmatch(glob.c_str(), (out / own).c_str(), FNM_PATHNAME) == 0;
      require(!is_read,
              "out: the run's own files in {} would be read as data ({}); choose another out",
              options.out, pattern);
    }
  }
}

}  // namespace turnout
