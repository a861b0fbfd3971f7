#include "model/weights_io.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/error.h"
#include "io/checksum.h"
#include "io/json.h"

namespace turnout {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr const char* kHead = "lm_head.weight";

// The tensors that a parameter is on disk.
std::vector<NamedTensor> stored_as(const Parameter& parameter, ExpertLayout layout) {
  const Tensor& master = parameter.master;
  if (parameter.kind == ParameterKind::balancing_bias) return {{parameter.name, master, true}};
  if (master.rank() < 3 || layout == ExpertLayout::fused) return {{parameter.name, master}};
  const std::string stem = parameter.name.substr(0, parameter.name.rfind('.'));
  std::vector<NamedTensor> pieces;
  for (Index expert = 0; expert < master.size(0); ++expert) {
    const auto add = [&](std::string_view part, const Tensor& tensor) {
      pieces.push_back({fmt::format("{}.{}.{}.weight", stem, expert, part), tensor});
    };
    if (parameter.name.ends_with("gate_up_proj")) {
      const Index width = master.size(1) / 2;
      add("gate_proj", master[expert].slice(0, 0, width));
      add("up_proj", master[expert].slice(0, width, width));
    } else {
      add("down_proj", master[expert]);
    }
  }
  return pieces;
}

std::set<std::string> shards_in_index(const Path& index) {
  const Json map = read_json_object(index).value("weight_map", Json());
  require(map.is_object(), "{}: it has no weight_map; download it again", index.string());
  std::set<std::string> shards;
  for (const Json& shard : map) {
    if (!shard.is_string() || Path(shard.get<std::string>()).has_parent_path()) {
      refuse("{}: {} is not the name of a file in the same folder; download the index again",
             index.string(), excerpt(shard));
    }
    shards.insert(shard.get<std::string>());
  }
  return shards;
}

}  // namespace

StoredWeights::StoredWeights(const Path& folder) : folder_(folder) {
  if (std::filesystem::exists(folder / kSingleFile)) {
    add_file(folder / kSingleFile);
    return;
  }
  require(std::filesystem::exists(folder / kIndexFile),
          "{}: it has no {} or {}; save the weights as safetensors, or give its config.json to "
          "start from random weights",
          folder.string(), kSingleFile, kIndexFile);
  for (const std::string& shard : shards_in_index(folder / kIndexFile)) add_file(folder / shard);
}

void StoredWeights::add_file(const Path& path) {
  files_.emplace_back(path);
  for (const auto& [name, entry] : files_.back().entries()) {
    require(file_of_.emplace(name, std::ssize(files_) - 1).second,
            "{}: {} is also in another shard; download the model again", path.string(), name);
  }
}

void StoredWeights::load(const Parameters& parameters, bool has_balancing_bias) const {
  std::vector<NamedTensor> wanted;
  std::map<std::string, Index> unused = file_of_;
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.kind == ParameterKind::balancing_bias && !has_balancing_bias) {
      std::fill_n(parameter.master.data<float>(), parameter.master.elements(), 0.0F);
      continue;
    }
    const bool fused = file_of_.contains(parameter.name);
    for (NamedTensor& piece :
         stored_as(parameter, fused ? ExpertLayout::fused : ExpertLayout::one_by_one)) {
      require(unused.erase(piece.name) == 1,
              "{}: the tensor {} is missing; check that config.json belongs to these weights",
              folder_.string(), piece.name);
      wanted.push_back(std::move(piece));
    }
  }
  const bool repeats_tied_head = unused.erase(kHead) == 1;
  if (!unused.empty()) {
    refuse("{}: the model has no place for the tensor {}; check that config.json belongs to it",
           files_[unused.begin()->second].file().path().string(), unused.begin()->first);
  }
  for (const NamedTensor& each : wanted)
    files_[file_of_.at(each.name)].read(each.name, each.tensor);
  if (repeats_tied_head) check_tied_head(parameters.all().front());
}

void StoredWeights::check_tied_head(const Parameter& embedding) const {
  Arena arena;
  const Tensor head = arena.allocate(kHead, embedding.master.dtype(), embedding.shape);
  files_[file_of_.at(kHead)].read(kHead, head);
  require(std::memcmp(head.data(), embedding.master.data(), head.bytes()) == 0,
          "{}: {} differs from {}, which config.json ties it to; set tie_word_embeddings to false",
          folder_.string(), kHead, embedding.name);
}

std::string StoredWeights::fingerprint() const {
  constexpr Index kSampleBytes = 4096;
  Checksum checksum;
  for (const auto& [name, file] : file_of_) {
    const auto& entry = files_[file].entries().at(name);
    checksum.add(name).add(entry.bytes);
    checksum.add(files_[file].file().read_up_to(entry.offset, std::min(entry.bytes, kSampleBytes)));
  }
  return checksum.hex();
}

void write_weights(const Path& folder, const Parameters& parameters, DType dtype,
                   ExpertLayout layout, Index shard_bytes) {
  std::vector<std::vector<NamedTensor>> shards(1);
  Index total = 0;
  Index in_shard = 0;
  for (const Parameter& parameter : parameters.all()) {
    for (NamedTensor& piece : stored_as(parameter, layout)) {
      const Index bytes = piece.tensor.elements() * size_of(piece.stays_f32 ? DType::f32 : dtype);
      if (in_shard > 0 && in_shard + bytes > shard_bytes) {
        shards.emplace_back();
        in_shard = 0;
      }
      shards.back().push_back(std::move(piece));
      in_shard += bytes;
      total += bytes;
    }
  }
  if (shards.size() == 1) return write_safetensors(folder / kSingleFile, shards[0], dtype);

  Json index = {{"metadata", {{"total_size", total}}}};
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_safetensors(folder / name, shards[i], dtype);
    for (const NamedTensor& piece : shards[i]) index["weight_map"][piece.name] = name;
  }
  write_file(folder / kIndexFile, format_json(index));
}

}  // namespace turnout
