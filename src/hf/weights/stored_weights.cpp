#include "hf/weights/stored_weights.h"

#include <algorithm>

#include "core/error.h"
#include "core/progress.h"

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

StoredWeights::StoredWeights(const Path& folder, const HfConfig& config)
    : folder_(folder),
      family_(config.family),
      format_(config.quantization.format()),
      files_(with_weights(folder), kWeightsStem, format_),
      trunk_(config.spec.names.trunk),
      stored_trunk_(trunk_),
      hidden_(config.spec.hidden),
      has_wrapper_(config.wrapper != nullptr) {
  for (const std::string_view trunk : kTrunks) {
    if (!has(config.spec.embedding_name())) stored_trunk_ = trunk;
  }
  if (!has(config.spec.embedding_name())) stored_trunk_ = trunk_;
  // One type must hold the scales of all the experts of a stack.
  for (bool is_first = true; const auto& [name, tensor] : files_.quantized()) {
    if (std::exchange(is_first, false) || tensor.scale_type() == DType::f32)
      format_.value().scale = tensor.scale_type();
  }
}

bool StoredWeights::is_outside_decoder(const std::string& name) const {
  const bool is_wrapped = has_wrapper_ && stored_trunk_.find("language_model") != std::string::npos;
  return ("." + name).find(".mtp.") != std::string::npos ||
         (is_wrapped && !name.starts_with(stored_trunk_) && name != stored_name(kHeadName));
}

FileStyle StoredWeights::style() const {
  FileStyle style{.repeats_tied_head = has(kHeadName),
                  .type = files_.quantized().empty() ? files_.dominant_type() : StoredType::bf16,
                  .trunk = stored_trunk_ == trunk_ ? "" : stored_trunk_};
  for (const auto& [name, file] : files_.names()) {
    if (!name.ends_with(".experts.down_proj") || is_outside_decoder(name)) continue;
    style.is_fused = true;
    style.is_transposed = family_->published.may_transpose_stacks &&
                          has_transposed_stacks(name.substr(0, name.rfind('.')));
  }
  for (const auto& [name, file] : files_.names()) {
    if (const auto type = files_.type_of(name);
        type && type != style.type && !is_outside_decoder(name))
      style.other_types[name] = *type;
  }
  return style;
}

// Upright, gate_up_proj is [experts, 2 · width, hidden] and down_proj [experts, hidden, width].
// They cannot both be square.
bool StoredWeights::has_transposed_stacks(const std::string& module) const {
  const auto first = files_.shape_of(module + ".gate_up_proj"),
             down = files_.shape_of(module + ".down_proj");
  return first.size() == 3 && down.size() == 3 && first[1] == hidden_ && down[2] == hidden_ &&
         first[2] == 2 * down[1];
}

std::vector<StoredTensor> StoredWeights::tensors_of(const Parameter& parameter) const {
  const bool turns = is_expert_matrix(parameter.role) && !parameter.is_stored_transposed &&
                     has_transposed_stacks(stored_name(parameter.module_name()));
  // MXFP4's blocks run along the inputs, so it is upright even where a plain stack is transposed.
  if (const std::string name = stored_name(parameter.name);
      format_ && format_->code == CodeType::e2m1 && files_.find_quantized(name) != nullptr) {
    return {{name, parameter.shape, &parameter, parameter.master}};
  }
  std::vector<StoredTensor> tensors =
      !has(parameter.name)
          ? as_published(parameter, *family_)
          : std::vector{turns ? as_transposed(parameter) : as_in_memory(parameter)};
  for (StoredTensor& tensor : tensors) tensor.name = stored_name(tensor.name);
  return tensors;
}

ValueReader StoredWeights::reader(const Parameter& parameter) const {
  std::vector<TensorValues> parts;
  for (const StoredTensor& tensor : tensors_of(parameter)) parts.push_back(files_.values(tensor));
  const Index each = parameter.shape.elements() / std::ssize(parts);
  return [parts = std::move(parts), each](Index first, std::span<float> values) mutable {
    read_by_blocks(each, first, values, [&](Index number, Index at, std::span<float> part) {
      parts[number].read(at, part);
    });
  };
}

std::vector<const QuantizedTensor*> StoredWeights::quantized_tensors(
    const Parameter& parameter) const {
  std::vector<const QuantizedTensor*> found;
  for (const StoredTensor& tensor : tensors_of(parameter))
    found.push_back(&files_.quantized().at(tensor.name));
  return found;
}

std::optional<QuantLayout> StoredWeights::quant_layout(const Parameter& parameter) const {
  if (files_.quantized().empty()) return std::nullopt;
  const std::vector<StoredTensor> tensors = tensors_of(parameter);
  for (const StoredTensor& tensor : tensors) {
    if (files_.find_quantized(tensor.name) == nullptr) return std::nullopt;
  }
  const bool is_split = tensors[0].shape.ndim() < parameter.shape.ndim();
  return QuantLayout{.format = format_.value(),
                     .parts = is_split ? std::ssize(tensors) / parameter.shape[0] : 1,
                     .is_transposed = tensors[0].transposed.ndim() > 0,
                     .is_published = true};
}

std::vector<StoredTensor> StoredWeights::copies_of(const std::vector<std::string>& names) const {
  std::vector<StoredTensor> copies;
  for (const std::string& name : names) {
    if (const QuantizedTensor* tensor = files_.find_quantized(name)) {
      copies.push_back({.name = name,
                        .shape = tensor->shape(),
                        .parameter = nullptr,
                        .owned = {},
                        .produce = std::bind_front(&QuantizedTensor::read, tensor),
                        .type = StoredType::bf16});
      continue;
    }
    const SafetensorsReader* file = files_.names().at(name);
    copies.push_back({.name = name,
                      .shape = {file->entries().at(name).bytes},
                      .parameter = nullptr,
                      .owned = {},
                      .copied_from = file});
  }
  return copies;
}

std::vector<std::string> StoredWeights::check(
    const Parameters& parameters, Wanted wanted,
    const std::vector<std::string>& unused_prefixes) const {
  auto unused = files_.names();
  for (const Parameter& parameter : parameters.all()) {
    for (const Alias& alias : parameter.aliases) unused.erase(stored_name(alias.name));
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
    if (entry.first.ends_with(".rotary_emb.inv_freq") || is_outside_decoder(entry.first)) continue;
    const auto starts_it = [&](const std::string& prefix) {
      return entry.first.starts_with(prefix);
    };
    require(std::ranges::any_of(unused_prefixes, starts_it),
            "{}: the model has no place for the tensor {}; check that config.json belongs to it",
            entry.second->file().path().string(), entry.first);
  }
  return names;
}

void StoredWeights::load(const Context& host, const Parameters& parameters, Wanted wanted) const {
  std::vector<StoredTensor> tensors;
  for (const Parameter& parameter : parameters.all()) {
    if (wanted(parameter)) std::ranges::move(tensors_of(parameter), std::back_inserter(tensors));
  }
  files_.read(host, tensors, parameters.rank());
}

void StoredWeights::check_repeat(const Parameter& parameter, const Alias& alias) const {
  const ValueReader original = reader(parameter);
  TensorValues repeat = files_.values({stored_name(alias.name), parameter.shape, &parameter, {}});
  for_each_piece(parameter.shape.elements(), [&](Index first, std::span<float> values) {
    std::vector<float> repeated(values.size());
    original(first, values);
    repeat.read(first, repeated);
    require(std::ranges::equal(values, repeated), "{}: {} differs from {}, which {}",
            folder_.string(), alias.name, parameter.name,
            alias.is_exported ? "an MTP layer shares; train with mtp.depth=0"
                              : "config.json ties it to; set tie_word_embeddings to false");
  });
}

}  // namespace turnout
