#include "hf/adapters/adapter.h"

#include <fmt/ranges.h>

#include <limits>

#include "comm/collectives.h"
#include "core/error.h"
#include "hf/weights/plain_parameters.h"
#include "hf/weights/tensor_names.h"
#include "io/checksum.h"

namespace turnout {
namespace {

// transformers' own loader looks for token rows under the adapter's name, which PEFT leaves out,
// and would start them afresh. Each passes over the other's copy.
constexpr const char* kAsInTransformers = ".default";

std::string without_last_part(const std::string& name) { return name.substr(0, name.rfind('.')); }

std::string token_rows_name(const std::string& module) {
  return fmt::format("{}{}.token_adapter.trainable_tokens_delta", kPeftPrefix, module);
}

// PEFT wraps a module once for each stack that it adapts, and gate_up_proj's wrapper is the inner.
// Its B is [out, rank · experts], with the expert changing fastest.
StoredTensor as_in_peft(const Parameter& factor, const std::map<std::string, LoraSize>& adapted) {
  const std::string module = factor.adapts->module_name();
  if (factor.role == Role::token_rows) {
    return {token_rows_name(module), factor.shape, &factor, factor.master};
  }
  const bool is_a = factor.role == Role::lora_a;
  const bool is_inner = is_expert_matrix(factor.adapts->role) &&
                        factor.adapts->role != Role::expert_down &&
                        adapted.contains(module + ".down_proj");
  StoredTensor tensor{fmt::format("{}{}{}.lora_{}.weight", kPeftPrefix, module,
                                  is_inner ? ".base_layer" : "", is_a ? 'A' : 'B'),
                      factor.shape, &factor, factor.master};
  const Shape& shape = factor.shape;
  if (!factor.has_axis(LogicalAxis::expert)) return tensor;
  tensor.shape = is_a ? Shape{shape[0] * shape[1], shape[2]} : Shape{shape[1], shape[2] * shape[0]};
  if (!is_a) tensor.transposed = {shape[0], shape[1] * shape[2]};
  return tensor;
}

Path with_adapter_weights(const Path& folder) {
  require(TensorFiles::exist(folder, kAdapterStem),
          "{}: it has no {}.safetensors; save the adapter as safetensors", folder.string(),
          kAdapterStem);
  return folder;
}

}  // namespace

bool StoredAdapter::exists(const Path& folder) {
  return std::filesystem::exists(folder / kAdapterConfig);
}

StoredAdapter::StoredAdapter(const Path& folder)
    : folder_(folder), files_(with_adapter_weights(folder), kAdapterStem), config_(folder) {
  finetune_.lora_rank = config_.size_of("").rank;
  finetune_.lora_alpha = config_.size_of("").alpha;
  if (!config_.server()) fit_to({});
}

void StoredAdapter::fit_to(const HfConfig& config) {
  const ModelSpec& model = config.spec;
  trunk_ = model.names.trunk;
  const auto* found = std::ranges::find_if(kTrunks, [&](std::string_view trunk) {
    const std::string prefix = fmt::format("{}{}layers.", kPeftPrefix, trunk);
    const auto first = files_.names().lower_bound(prefix);
    return first != files_.names().end() && first->first.starts_with(prefix);
  });
  stored_trunk_ = found != kTrunks.end() ? *found : trunk_;
  const std::optional<Server> server = config_.server();
  server ? find_served(config, *server) : find_adapted();
  require(!finetune_.adapted.empty(), "{}: it has no LoRA tensors; is it the right folder?",
          folder_.string());
  finetune_.trained_tokens.clear();
  for (const std::string& name : {model.embedding_name(), std::string(kHeadName)}) {
    const std::string module = without_last_part(with_trunk(name, trunk_, stored_trunk_));
    const auto ids = config_.trainable_tokens(module, name != kHeadName);
    // PEFT stores the rows of a tied head only once, as the embedding's.
    const bool is_stored = files_.names().contains(token_rows_name(module));
    if (!ids.empty() && (is_stored || name != kHeadName)) finetune_.trained_tokens[name] = ids;
  }
}

std::vector<StoredTensor> StoredAdapter::stored(const Parameter& factor) const {
  if (served_.contains(factor.adapts->name)) {
    std::vector<StoredTensor> tensors;
    for (const ServedModule& module : served_.at(factor.adapts->name)) {
      tensors.push_back({module.tensor_name(factor.role),
                         module.shape_of(*factor.adapts, factor.role, finetune_.lora_rank),
                         &factor,
                         {}});
    }
    return tensors;
  }
  StoredTensor tensor = as_in_peft(factor, finetune_.adapted);
  tensor.name = std::string(kPeftPrefix) +
                with_trunk(tensor.name.substr(kPeftPrefix.size()), trunk_, stored_trunk_);
  return {tensor};
}

void StoredAdapter::find_served(const HfConfig& config, Server server) {
  const PlainParameters parameters(config.spec);
  const ServedNames names = served_names(*config.family, server);
  for (const Parameter& matrix : parameters.all()) {
    if (!matrix.has_axis(LogicalAxis::input) || !matrix.has_axis(LogicalAxis::output)) continue;
    std::vector<ServedModule> modules = served_modules(matrix, config.spec, names, stored_trunk_);
    if (!files_.names().contains(modules.front().tensor_name(Role::lora_a))) continue;
    finetune_.adapted[matrix.name] = {finetune_.lora_rank, finetune_.lora_alpha};
    served_[matrix.name] = std::move(modules);
  }
}

// Puts a factor together from its modules' parts of it.
std::vector<float> StoredAdapter::joined(const Parameter& factor) const {
  const Parameter& matrix = *factor.adapts;
  const std::vector<StoredTensor> tensors = stored(factor);
  const Index rank = finetune_.lora_rank, outputs = matrix.size_of(LogicalAxis::output);
  std::vector<float> all(factor.shape.elements()), part;
  for (Index i = 0; const ServedModule& module : served_.at(matrix.name)) {
    const StoredTensor& tensor = tensors[i++];
    part.resize(tensor.shape.elements());
    files_.values(tensor).read(0, part);
    if (factor.role == Role::lora_b) {
      for (Index row = 0; row < std::ssize(part) / rank; ++row)
        std::copy_n(&part[row * rank], rank, &all[module.row_in_stack(row, outputs) * rank]);
      continue;
    }
    float* place = &all[module.experts.first * rank * matrix.size_of(LogicalAxis::input)];
    if (module.rows.first == 0) std::ranges::copy(part, place);
    require(std::equal(part.begin(), part.end(), place),
            "{}: {} differs from the gate's, but here the two share one; export the adapter again",
            folder_.string(), tensor.name);
  }
  return all;
}

void StoredAdapter::find_adapted() {
  finetune_.adapted.clear();
  constexpr std::string_view kSuffix = ".lora_A.weight";
  for (const auto& [name, file] : files_.names()) {
    if (!name.starts_with(kPeftPrefix) || !name.ends_with(kSuffix)) continue;
    const std::string module =
        without_last_part(without_last_part(name.substr(kPeftPrefix.size())));
    const bool is_inner = module.ends_with(".experts.base_layer");
    if (!is_inner && !module.ends_with(".experts")) {
      const std::string weight = module + ".weight";
      finetune_.adapted[with_trunk(weight, stored_trunk_, trunk_)] =
          config_.size_of(config_.targets_parameter(weight) ? weight : module);
      continue;
    }
    config_.require_current_stacks();
    const std::string experts = is_inner ? without_last_part(module) : module;
    const std::string first =
        config_.targets_parameter(experts + ".up_proj") ? ".up_proj" : ".gate_up_proj";
    const bool is_down = !is_inner && config_.targets_parameter(experts + ".down_proj");
    const std::string stack = experts + (is_down ? ".down_proj" : first);
    finetune_.adapted[with_trunk(stack, stored_trunk_, trunk_)] = config_.size_of(stack);
  }
}

void StoredAdapter::check(const Parameters& parameters) const {
  auto unused = files_.names();
  for (const Parameter& factor : parameters.all()) {
    if (factor.adapts == nullptr) continue;
    for (const StoredTensor& tensor : stored(factor)) {
      files_.check(tensor);
      unused.erase(tensor.name);
      if (factor.role == Role::token_rows) unused.erase(tensor.name + kAsInTransformers);
    }
  }
  if (unused.empty()) return;
  refuse("{}: the model has no place for {}; if the adapter is for this model, merge it with PEFT",
         folder_.string(), unused.begin()->first);
}

void StoredAdapter::load(const Parameters& parameters) const {
  for (const Parameter& factor : parameters.all()) {
    if (factor.adapts == nullptr) continue;
    if (!served_.contains(factor.adapts->name)) {
      files_.read(stored(factor).front(), parameters.rank());
      continue;
    }
    const std::vector<float> all = joined(factor);
    fill_owned(as_in_memory(factor), parameters.rank(), [&](Index first, std::span<float> part) {
      std::copy_n(&all[first], part.size(), part.begin());
    });
  }
}

std::vector<float> StoredAdapter::values(const Parameter& factor) const {
  if (served_.contains(factor.adapts->name)) return joined(factor);
  TensorValues reader = files_.values(stored(factor).front());
  std::vector<float> all(factor.shape.elements());
  reader.read(0, all);
  return all;
}

Fingerprint StoredAdapter::fingerprint() const {
  const Fingerprint tensors = files_.fingerprint();
  Checksum whole;
  for (const auto& [name, size] : finetune_.adapted) whole.add(fmt::format("{}", size.alpha));
  return {Checksum().add(fmt::format("{}", finetune_.lora_alpha)).add(tensors.sampled).hex(),
          whole.add(fmt::format("{}", finetune_.trained_tokens)).add(tensors.whole).hex()};
}

std::vector<StoredTensor> adapter_tensors(const Parameters& parameters,
                                          const FinetuneSpec& finetune) {
  std::map<std::string, LoraSize> adapted;
  for (const Parameter& factor : parameters.all()) {
    if (factor.role == Role::lora_a)
      adapted[factor.adapts->name] = finetune.size_of(*factor.adapts);
  }
  std::vector<StoredTensor> factors;
  for (const Parameter& factor : parameters.all()) {
    if (factor.adapts != nullptr) factors.push_back(as_in_peft(factor, adapted));
    if (factor.role == Role::token_rows)
      factors.emplace_back(as_in_peft(factor, adapted)).name += kAsInTransformers;
  }
  return factors;
}

Writers write_adapter(Communicator& comm, const Path& folder, const Parameters& parameters,
                      const std::vector<StoredTensor>& factors, const FinetuneSpec& finetune,
                      const BaseModel& base, StoredType type) {
  on_rank0(comm, "saving", [&] { write_adapter_config(folder, parameters, finetune, base); });
  // PEFT reads no shards.
  return write_tensor_files(comm, folder, kAdapterStem, factors, type,
                            std::numeric_limits<Index>::max());
}

}  // namespace turnout
