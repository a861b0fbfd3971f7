#include "hf/weights/shard_index.h"

#include "core/error.h"
#include "io/json.h"

namespace turnout {

Path single_file(const Path& folder, std::string_view stem) {
  return folder / fmt::format("{}.safetensors", stem);
}

Path index_file(const Path& folder, std::string_view stem) {
  return single_file(folder, stem) += ".index.json";
}

std::set<std::string> shards_in_index(const Path& index) {
  Json stored = read_json_object(index);
  const Json& map = stored["weight_map"];
  require(map.is_object() && !map.empty(), "{}: it has no weight_map; download it again",
          index.string());
  require(std::ssize(map) <= kMostTensors, "{}: it lists {} tensors, above the limit of {}",
          index.string(), map.size(), kMostTensors);
  std::set<std::string> shards;
  for (const Json& shard : map) {
    if (!shard.is_string() || !is_file_name(shard.get<std::string>())) {
      refuse("{}: {} is not the name of a file in the same folder; download the index again",
             index.string(), excerpt(shard));
    }
    shards.insert(shard.get<std::string>());
    require(std::ssize(shards) <= kMostShards, "{}: it lists more shards than the limit of {}",
            index.native(), kMostShards);
  }
  return shards;
}

void write_index(const Path& index, const std::map<std::string, std::string>& shard_of_tensor,
                 Index total_bytes) {
  write_file(index, format_json({{"metadata", {{"total_size", total_bytes}}},
                                 {"weight_map", shard_of_tensor}}));
}

}  // namespace turnout
