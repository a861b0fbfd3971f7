#include "train/data/splits.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <map>

#include "io/text.h"

namespace turnout {
namespace {

enum class Split : std::uint8_t { unnamed, train, validation, test };

// The words that Hugging Face's `datasets` knows splits by.
const std::map<std::string, Split>& split_words() {
  using enum Split;
  static const std::map<std::string, Split> words{
      {"train", train},      {"training", train}, {"validation", validation},
      {"valid", validation}, {"val", validation}, {"dev", validation},
      {"test", test},        {"testing", test},   {"eval", test},
      {"evaluation", test}};
  return words;
}

// In a name such as train_test.jsonl, the word that keeps it from being trained decides.
Split split_named_in(const std::string& name) {
  const std::string lower = lowercase(name);
  Split found = Split::unnamed;
  for (std::size_t start = 0, end = 0; start < lower.size(); start = end + 1) {
    end = std::min(lower.find_first_of("-._ 0123456789", start), lower.size());
    const auto word = split_words().find(lower.substr(start, end - start));
    if (word != split_words().end()) found = std::max(found, word->second);
  }
  return found;
}

// The innermost folder that is called just that decides, and else the innermost name with a word.
Split split_of(const Path& relative) {
  Split by_folder = Split::unnamed, by_word = Split::unnamed;
  for (const Path& part : relative) {
    const Split named = split_named_in(part);
    if (named != Split::unnamed) by_word = named;
    if (split_words().contains(lowercase(part.string()))) by_folder = named;
  }
  return by_folder != Split::unnamed ? by_folder : by_word;
}

bool has_name_like(const Path& path, std::initializer_list<const char*> globs) {
  const std::string name = lowercase(path.filename().string());
  return std::ranges::any_of(globs,
                             [&](const char* glob) { return fnmatch(glob, name.c_str(), 0) == 0; });
}

// `save_to_disk` writes these, and `Dataset.map` leaves its cache among them.
bool is_bookkeeping(const Path& path) {
  return has_name_like(path, {"dataset_info.json", "dataset_infos.json", "dataset_dict.json",
                              "cache-*.arrow"}) ||
         (path.filename() == "state.json" &&
          std::filesystem::exists(path.parent_path() / "dataset_info.json"));
}

bool is_data(const Path& path) {
  return !is_bookkeeping(path) &&
         !has_name_like(path, {"readme*", "licen[cs]e*", "requirements*.txt", "cmakelists.txt"}) &&
         (needs_parsing(path) || has_name_like(path, {"*.txt", "*.raw", "*.bin", "*.tokens"}));
}

}  // namespace

bool needs_parsing(const Path& path) {
  return has_name_like(path, {"*.jsonl", "*.ndjson", "*.json", "*.csv", "*.tsv", "*.parquet",
                              "*.arrow", "*.gz", "*.zst"});
}

FolderSplits FolderSplits::of(const Path& folder, const std::vector<Path>& files) {
  std::map<Split, std::vector<Path>> data;
  FolderSplits splits;
  for (const Path& file : files)
    (is_data(file) ? data[split_of(file.lexically_relative(folder))] : splits.others)
        .push_back(file);
  splits.validation = data[Split::validation];
  splits.test = data[Split::test];
  const bool holds_out = !splits.validation.empty() || !splits.test.empty();
  const bool has_records = std::ranges::any_of(
      files, [](const Path& file) { return is_data(file) && needs_parsing(file); });
  // Then it is no data set, but a folder of texts, such as books or source code.
  if (!holds_out && !has_records)
    return {.train = files, .validation = {}, .test = {}, .others = {}};

  splits.train = data[Split::train];
  std::vector<Path>& rest = holds_out && !splits.train.empty() ? splits.others : splits.train;
  std::ranges::copy(data[Split::unnamed], std::back_inserter(rest));
  std::ranges::sort(rest);
  return splits;
}

}  // namespace turnout
