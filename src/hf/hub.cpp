#include "hf/hub.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "hf/config/hf_config.h"
#include "hf/weights/shard_index.h"
#include "io/python_helper.h"

namespace turnout {

bool is_hub_id(const std::string& name) {
  const std::string id = name.substr(0, name.find('@'));
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("/-_.").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  std::error_code unreadable;
  // The name and the revision become paths in the hub's cache.
  return name.find("..") == std::string::npos && name.find("@/") == std::string::npos &&
         std::ranges::count(id, '/') == 1 && std::ranges::all_of(id, is_allowed) &&
         std::isalnum(id.front()) != 0 && id.back() != '/' && !id.ends_with(".json") &&
         !std::filesystem::exists(id.substr(0, id.find('/')), unreadable);
}

Path fetch_from_hub(const std::string& id, ModelPart part) {
  constexpr std::array kParts{"config", "tokenizer", "weights"};
  PythonHelper helper(
      fmt::format("model: '{}' is not a folder here, and fetching it from the hub", id));
  Path folder = PythonHelper::path_from(
      helper.ask({{"do", "fetch"}, {"id", id}, {"part", kParts[static_cast<int>(part)]}}));
  const Path index = index_file(folder, kWeightsStem);
  if (part != ModelPart::weights || std::filesystem::exists(single_file(folder, kWeightsStem)) ||
      !std::filesystem::exists(index)) {
    return folder;
  }
  // A model that will be refused is refused before its shards are fetched.
  if (const Path file = folder / "config.json"; std::filesystem::exists(file))
    HfConfig::read(file).quantization.require_implemented(file);
  return PythonHelper::path_from(
      helper.ask({{"do", "fetch_files"}, {"id", id}, {"names", shards_in_index(index)}}));
}

}  // namespace turnout
