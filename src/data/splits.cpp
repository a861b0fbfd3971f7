#include "data/splits.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/error.h"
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

bool is_card(const Path& path) {
  return is_bookkeeping(path) || has_name_like(path, {"readme*", "licen[cs]e*"});
}

bool has_data_extension(const Path& path) {
  return !has_name_like(path, {"requirements*.txt", "cmakelists.txt"}) &&
         (needs_parsing(path) || has_name_like(path, {"*.txt", "*.raw", "*.bin", "*.tokens"}));
}

// Books and source code have such words in their names too, so among texts one word is not enough.
bool is_data_set(const Path& folder, std::map<Split, std::vector<Path>>& data) {
  const auto is_any = [&](Split split, const auto& predicate) {
    return std::ranges::any_of(data[split], predicate);
  };
  const auto is_just_a_split = [&](const Path& file) {
    const Path relative = file.lexically_relative(folder);
    return split_words().contains(lowercase(Path(relative).replace_extension().string()));
  };
  using enum Split;
  const bool holds_out = !data[validation].empty() || !data[test].empty();
  return (holds_out && !data[train].empty()) || is_any(validation, is_just_a_split) ||
         is_any(test, is_just_a_split) ||
         std::ranges::any_of(std::array{unnamed, train, validation, test},
                             [&](Split split) { return is_any(split, needs_parsing); });
}

std::uintmax_t bytes_of(const std::vector<Path>& files) {
  std::uintmax_t bytes = 0;
  for (const Path& file : files) bytes += std::filesystem::file_size(file);
  return bytes;
}

}  // namespace

bool needs_parsing(const Path& path) {
  return has_name_like(path, {"*.jsonl", "*.ndjson", "*.json", "*.csv", "*.tsv", "*.parquet",
                              "*.arrow", "*.gz", "*.zst"});
}

FolderSplits FolderSplits::of(const Path& folder, const std::vector<Path>& files) {
  const auto split_in_folder = [&](const Path& file) {
    return split_of(file.lexically_relative(folder));
  };
  const bool are_all_named = std::ranges::all_of(files, [&](const Path& file) {
    return is_card(file) || split_in_folder(file) != Split::unnamed;
  });
  const bool takes_any_extension =
      are_all_named && std::ranges::none_of(files, [](const Path& file) {
        return !is_card(file) && has_data_extension(file);
      });
  std::map<Split, std::vector<Path>> data;
  std::vector<Path> others, strays, all_data;
  for (const Path& file : files) {
    if (!is_card(file) && (takes_any_extension || has_data_extension(file))) {
      data[split_in_folder(file)].push_back(file);
      all_data.push_back(file);
    } else {
      others.push_back(file);
      if (!is_card(file)) strays.push_back(file);
    }
  }
  FolderSplits splits{data[Split::train], data[Split::validation], data[Split::test], others};
  const bool holds_out = !splits.validation.empty() || !splits.test.empty();
  if (!(are_all_named && holds_out) && !is_data_set(folder, data))
    return {.train = files, .validation = {}, .test = {}, .others = {}};

  const auto require_clear = [&](bool is_clear, const std::vector<Path>& some, const char* doubt) {
    if (is_clear) return;
    refuse("{0}: {1} {2}; name the files that you mean, or take them all as '{3}'", folder.string(),
           some.front().lexically_relative(folder).string(), doubt, (folder / "*").string());
  };
  require_clear(bytes_of(strays) <= bytes_of(all_data), strays,
                "and the like are most of it, but the rest looks like a data set");
  const std::vector<Path>& unnamed = data[Split::unnamed];
  if (holds_out && !splits.train.empty()) {
    std::ranges::copy(unnamed, std::back_inserter(splits.others));
  } else if (holds_out || !splits.train.empty()) {
    require_clear(unnamed.empty(), unnamed,
                  "has no split in its name, unlike other files, so it may hold held-out data");
  } else {
    splits.train = unnamed;
  }
  return splits;
}

}  // namespace turnout
