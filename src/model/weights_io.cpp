#include "model/weights_io.h"

#include <algorithm>

#include "core/error.h"
#include "io/checksum.h"

namespace turnout {
namespace {

void add_stored(const Parameter& parameter, bool one_by_one, std::vector<StoredTensor>& tensors) {
  const Shape& shape = parameter.shape;
  if (shape.rank() < 3 || !one_by_one) {
    return tensors.push_back({parameter.name, shape, &parameter, parameter.master});
  }
  const std::string stem = parameter.name.substr(0, parameter.name.rfind('.'));
  const std::vector<std::string_view> parts =
      parameter.name.ends_with("gate_up_proj")
          ? std::vector<std::string_view>{"gate_proj", "up_proj"}
          : std::vector<std::string_view>{"down_proj"};
  const Shape each{shape[1] / std::ssize(parts), shape[2]};
  for (Index expert = 0, offset = 0; expert < shape[0]; ++expert) {
    for (const std::string_view part : parts) {
      tensors.push_back({fmt::format("{}.{}.{}.weight", stem, expert, part), each, &parameter,
                         parameter.master, offset});
      offset += each.elements();
    }
  }
}

Path with_weights(const Path& folder) {
  require(StoredWeights::exist(folder),
          "{}: it has no model.safetensors or model.safetensors.index.json; save the weights as "
          "safetensors, or give its config.json to start from random weights",
          folder.string());
  return folder;
}

}  // namespace

bool StoredWeights::exist(const Path& folder) { return TensorFiles::exist(folder, kWeightsStem); }

StoredWeights::StoredWeights(const Path& folder)
    : folder_(folder), files_(with_weights(folder), kWeightsStem) {}

void StoredWeights::load(const Parameters& parameters, FunctionRef<bool(const Parameter&)> wanted,
                         const std::vector<std::string>& unused_prefixes) const {
  std::vector<StoredTensor> tensors;
  auto unused = files_.names();
  for (const Parameter& parameter : parameters.all()) {
    if (wanted(parameter)) add_stored(parameter, !has(parameter.name), tensors);
    for (const Alias& alias : parameter.aliases) unused.erase(alias.name);
  }
  for (const StoredTensor& tensor : tensors) {
    require(unused.erase(tensor.name) == 1,
            "{}: the tensor {} is missing; check that config.json belongs to these weights",
            folder_.string(), tensor.name);
  }
  for (const auto& entry : unused) {
    const auto starts_it = [&](const std::string& prefix) {
      return entry.first.starts_with(prefix);
    };
    require(std::ranges::any_of(unused_prefixes, starts_it),
            "{}: the model has no place for the tensor {}; check that config.json belongs to it",
            entry.second->file().path().string(), entry.first);
  }
  for (const StoredTensor& tensor : tensors) files_.read(tensor, parameters.rank());
  for (const Parameter& parameter : parameters.all()) {
    for (const Alias& alias : parameter.aliases) {
      if (has(alias.name)) check_repeat(parameter, alias, parameters.rank());
    }
  }
}

void StoredWeights::check_repeat(const Parameter& parameter, const Alias& alias, Index rank) const {
  Arena arena;
  const Tensor& master = parameter.master;
  const Tensor repeat = arena.allocate(alias.name, master.dtype(), master.shape());
  files_.read({alias.name, parameter.shape, &parameter, repeat}, rank);
  require(std::equal(master.data(), master.data() + master.bytes(), repeat.data()),
          "{}: {} differs from {}, which {}", folder_.string(), alias.name, parameter.name,
          alias.is_exported ? "a prediction layer shares; train with mtp.depth=0"
                            : "config.json ties it to; set tie_word_embeddings to false");
}

std::string StoredWeights::fingerprint() const {
  constexpr Index kSampleBytes = 4096;
  Checksum checksum;
  for (const auto& [name, reader] : files_.names()) {
    const auto& entry = reader->entries().at(name);
    checksum.add(name).add(entry.bytes);
    checksum.add(reader->file().read_up_to(entry.offset, std::min(entry.bytes, kSampleBytes)));
  }
  return checksum.hex();
}

std::vector<StoredTensor> stored_weights(const Parameters& parameters, WeightForm form) {
  std::vector<StoredTensor> tensors;
  for (const Parameter& parameter : parameters.all()) {
    add_stored(parameter, form == WeightForm::exported, tensors);
    for (const Alias& alias : parameter.aliases) {
      if (form != WeightForm::exported || !alias.is_exported) continue;
      tensors.push_back({alias.name, parameter.shape, &parameter, parameter.master});
    }
  }
  return tensors;
}

}  // namespace turnout
