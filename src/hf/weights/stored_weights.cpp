#include "hf/weights/stored_weights.h"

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
  FileStyle style{std::ranges::any_of(files_.names(), is_stack), has(kHeadName),
                  files_.dominant_type()};
  for (const auto& [name, file] : files_.names()) {
    if (const auto type = files_.type_of(name); type && type != style.type)
      style.other_types[name] = *type;
  }
  return style;
}

// A layer's two stacks cannot both be square, so the other one decides for one that is.
bool StoredWeights::is_transposed(const Parameter& stack) const {
  const Shape& shape = stack.shape;
  if (shape[1] != shape[2])
    return files_.shape_of(stack.name) == std::vector{shape[0], shape[2], shape[1]};
  const std::string stem = stack.module_name() + ".";
  return stack.role == Role::expert_down
             ? files_.shape_of(stem + "gate_up_proj") ==
                   std::vector{shape[0], shape[1], 2 * shape[1]}
             : files_.shape_of(stem + "down_proj") == std::vector{shape[0], shape[1] / 2, shape[1]};
}

std::vector<StoredTensor> StoredWeights::tensors_of(const Parameter& parameter) const {
  if (!has(parameter.name)) return as_published(parameter, *family_);
  StoredTensor whole = as_in_memory(parameter);
  if (const Shape& shape = parameter.shape;
      is_expert_matrix(parameter.role) && is_transposed(parameter)) {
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

std::vector<StoredTensor> StoredWeights::copies_of(const std::vector<std::string>& names) const {
  std::vector<StoredTensor> copies;
  for (const std::string& name : names) {
    const std::vector<Index> sizes = files_.shape_of(name);
    require(!sizes.empty() && sizes.size() <= 3,
            "{}: {} has {} dimensions, so it cannot be copied to the result; remove it",
            folder_.string(), name, sizes.size());
    const Shape shape = sizes.size() == 1   ? Shape{sizes[0]}
                        : sizes.size() == 2 ? Shape{sizes[0], sizes[1]}
                                            : Shape{sizes[0], sizes[1], sizes[2]};
    StoredTensor copy{.name = name, .shape = shape, .parameter = nullptr, .owned = {}};
    copy.type = files_.type_of(name);
    copy.produce = [values = files_.values(copy)](Index first, std::span<float> piece) mutable {
      values.read(first, piece);
    };
    copies.push_back(std::move(copy));
  }
  return copies;
}

std::vector<std::string> StoredWeights::check(
    const Parameters& parameters, Wanted wanted,
    const std::vector<std::string>& unused_prefixes) const {
  auto unused = files_.names();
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
  std::vector<std::string> names;
  for (const auto& entry : unused) {
    names.push_back(entry.first);
    // Old releases of transformers saved these, which follow from the config.
    if (entry.first.ends_with(".rotary_emb.inv_freq")) continue;
    const auto starts_it = [&](const std::string& prefix) {
      return entry.first.starts_with(prefix);
    };
    require(std::ranges::any_of(unused_prefixes, starts_it),
            "{}: the model has no place for the tensor {}; check that config.json belongs to it",
            entry.second->file().path().string(), entry.first);
  }
  return names;
}

void StoredWeights::load(const Parameters& parameters, Wanted wanted) const {
  for (const Parameter& parameter : parameters.all()) {
    if (!wanted(parameter)) continue;
    for (const StoredTensor& tensor : tensors_of(parameter)) files_.read(tensor, parameters.rank());
  }
}

void StoredWeights::check_repeat(const Parameter& parameter, const Alias& alias) const {
  const Reader original = reader(parameter);
  TensorValues repeat = files_.values({alias.name, parameter.shape, &parameter, {}});
  for_each_piece(parameter.shape.elements(), [&](Index first, std::span<float> values) {
    std::vector<float> repeated(values.size());
    original(first, values);
    repeat.read(first, repeated);
    require(std::ranges::equal(values, repeated), "{}: {} differs from {}, which {}",
            folder_.string(), alias.name, parameter.name,
            alias.is_exported ? "a MTP layer shares; train with mtp.depth=0"
                              : "config.json ties it to; set tie_word_embeddings to false");
  });
}

}  // namespace turnout
