#include "model/files/stored_weights.h"

#include <algorithm>

#include "core/error.h"

namespace turnout {
namespace {

Path with_weights(const Path& folder) {
  require(StoredWeights::exist(folder),
          "{}: it has no model.safetensors or model.safetensors.index.json; save the weights as "
          "safetensors, or give its config.json to start from random weights",
          folder.string());
  return folder;
}

}  // namespace

bool StoredWeights::exist(const Path& folder) { return TensorFiles::exist(folder, kWeightsStem); }

StoredWeights::StoredWeights(const Path& folder, const Family& family)
    : folder_(folder), family_(&family), files_(with_weights(folder), kWeightsStem) {}

FileStyle StoredWeights::style() const {
  const auto is_stack = [](const auto& entry) {
    return entry.first.ends_with(".experts.down_proj");
  };
  return {std::ranges::any_of(files_.names(), is_stack), has("lm_head.weight")};
}

bool StoredWeights::is_bf16() const {
  return std::ranges::all_of(files_.names(), [](const auto& each) {
    const SafetensorsReader::Entry& entry = each.second->entries().at(each.first);
    return entry.shape.size() < 2 || entry.dtype == "BF16";
  });
}

// A layer's two stacks cannot both be square, so the other one decides for one that is.
bool StoredWeights::is_transposed(const Parameter& stack) const {
  const Shape& shape = stack.shape;
  if (shape[1] != shape[2])
    return files_.shape_of(stack.name) == std::vector{shape[0], shape[2], shape[1]};
  const std::string stem = stack.module_name() + ".";
  return stack.name.ends_with("down_proj")
             ? files_.shape_of(stem + "gate_up_proj") ==
                   std::vector{shape[0], shape[1], 2 * shape[1]}
             : files_.shape_of(stem + "down_proj") == std::vector{shape[0], shape[1] / 2, shape[1]};
}

std::vector<StoredTensor> StoredWeights::tensors_of(const Parameter& parameter) const {
  if (!has(parameter.name)) return as_published(parameter, *family_);
  StoredTensor whole = as_in_memory(parameter);
  if (const Shape& shape = parameter.shape; shape.rank() == 3 && is_transposed(parameter)) {
    whole.shape = {shape[0], shape[2], shape[1]};
    whole.transposed = {shape[1], shape[2]};
  }
  return {whole};
}

StoredWeights::Reader StoredWeights::reader(const Parameter& parameter) const {
  std::vector<TensorValues> parts;
  for (const StoredTensor& tensor : tensors_of(parameter)) parts.push_back(files_.values(tensor));
  const Index each = parameter.shape.elements() / std::ssize(parts);
  return [parts = std::move(parts), each](Index first, std::span<float> values) mutable {
    read_by_blocks(each, first, values, [&](Index number, Index at, std::span<float> part) {
      parts[number].read(at, part);
    });
  };
}

void StoredWeights::check(const Parameters& parameters, Wanted wanted,
                          const std::vector<std::string>& unused_prefixes) const {
  auto unused = files_.names();
  // Old releases of transformers saved these, which follow from the config.
  std::erase_if(unused,
                [](const auto& entry) { return entry.first.ends_with(".rotary_emb.inv_freq"); });
  for (const Parameter& parameter : parameters.all()) {
    for (const Alias& alias : parameter.aliases) unused.erase(alias.name);
    if (!wanted(parameter)) continue;
    for (const StoredTensor& tensor : tensors_of(parameter)) {
      require(unused.erase(tensor.name) == 1,
              "{}: the tensor {} is missing; check that config.json belongs to these weights",
              folder_.string(), tensor.name);
      files_.check(tensor);
    }
  }
  for (const auto& entry : unused) {
    const auto starts_it = [&](const std::string& prefix) {
      return entry.first.starts_with(prefix);
    };
    require(std::ranges::any_of(unused_prefixes, starts_it),
            "{}: the model has no place for the tensor {}; check that config.json belongs to it",
            entry.second->file().path().string(), entry.first);
  }
}

void StoredWeights::load(const Parameters& parameters, Wanted wanted,
                         const std::vector<std::string>& unused_prefixes) const {
  check(parameters, wanted, unused_prefixes);
  for (const Parameter& parameter : parameters.all()) {
    if (!wanted(parameter)) continue;
    for (const StoredTensor& tensor : tensors_of(parameter)) files_.read(tensor, parameters.rank());
    for (const Alias& alias : parameter.aliases) {
      if (has(alias.name)) check_repeat(parameter, alias, parameters.rank());
    }
  }
}

void StoredWeights::check_repeat(const Parameter& parameter, const Alias& alias, Index rank) const {
  Arena arena;
  std::vector<std::byte> room;
  const Tensor master = parameter.on_host(parameter.master, room);
  const Tensor repeat = arena.allocate(alias.name, master.dtype(), master.shape());
  files_.read({alias.name, parameter.shape, &parameter, repeat}, rank);
  require(std::equal(master.data(), master.data() + master.bytes(), repeat.data()),
          "{}: {} differs from {}, which {}", folder_.string(), alias.name, parameter.name,
          alias.is_exported ? "a prediction layer shares; train with mtp.depth=0"
                            : "config.json ties it to; set tie_word_embeddings to false");
}

}  // namespace turnout
