#include "model/files/adapter.h"

#include <cmath>
#include <limits>

#include "comm/collectives.h"
#include "io/checksum.h"
#include "io/format_version.h"
#include "model/key_reader.h"

namespace turnout {
namespace {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr std::string_view kAdapterStem = "adapter_model";
constexpr const char* kBaseFile = "turnout_base.json";
constexpr int kBaseVersion = 1;
constexpr std::string_view kPeftPrefix = "base_model.model.";

std::string without_last_part(const std::string& name) { return name.substr(0, name.rfind('.')); }

// PEFT wraps a module once for each stack that it adapts, and gate_up_proj's wrapper is the inner.
// Its B is [out, rank · experts], with the expert changing fastest.
StoredTensor as_in_peft(const Parameter& factor, const std::set<std::string>& adapted) {
  const std::string module = factor.adapts->module_name();
  const bool is_inner =
      factor.adapts->name.ends_with(".gate_up_proj") && adapted.contains(module + ".down_proj");
  StoredTensor tensor{fmt::format("{}{}{}.lora_{}.weight", kPeftPrefix, module,
                                  is_inner ? ".base_layer" : "", factor.is_lora_a() ? 'A' : 'B'),
                      factor.shape, &factor, factor.master};
  const Shape& shape = factor.shape;
  if (shape.rank() < 3) return tensor;
  tensor.shape = factor.is_lora_a() ? Shape{shape[0] * shape[1], shape[2]}
                                    : Shape{shape[1], shape[2] * shape[0]};
  if (!factor.is_lora_a()) tensor.transposed = {shape[0], shape[1] * shape[2]};
  return tensor;
}

Path with_adapter_weights(const Path& folder) {
  require(TensorFiles::exist(folder, kAdapterStem),
          "{}: it has no {}.safetensors; save the adapter as safetensors", folder.string(),
          kAdapterStem);
  return folder;
}

// The system would end a path at a zero.
bool is_usable_text(const Json& value) {
  const std::string text = value.is_string() ? value.get<std::string>() : "";
  return !text.empty() && text.find('\0') == std::string::npos;
}

// Others of PEFT's options only say how training began or went.
void require_plain_lora(KeyReader& keys, const Json& config) {
  keys.only("peft_type", "LORA");
  keys.only("bias", "none");
  for (const char* key : {"use_dora", "lora_bias", "fan_in_fan_out", "use_qalora", "rank_pattern",
                          "alpha_pattern", "modules_to_save", "trainable_token_indices",
                          "layer_replication", "alora_invocation_tokens", "arrow_config"}) {
    const Json value = config.value(key, Json());
    keys.check(value.empty() || value == false, key,
               "only plain LoRA is implemented, so merge this adapter with PEFT");
  }
  const Json start = config.value("init_lora_weights", Json());
  keys.check(!start.is_string() || start == "gaussian" || start == "eva" || start == "orthogonal",
             "init_lora_weights",
             "that changes the base weights too, so merge this adapter with PEFT");
}

}  // namespace

bool StoredAdapter::exists(const Path& folder) {
  return std::filesystem::exists(folder / kAdapterConfig);
}

StoredAdapter::StoredAdapter(const Path& folder)
    : folder_(folder), files_(with_adapter_weights(folder), kAdapterStem) {
  Json config = read_json_object(folder / kAdapterConfig, kConfigLimits);
  KeyReader keys(config, {{"r", 8}, {"lora_alpha", 8}}, (folder / kAdapterConfig).string());
  require_plain_lora(keys, config);
  tuning_.lora_rank = keys.count("r", 1, 4096);
  tuning_.lora_alpha =
      keys.number("lora_alpha") * (keys.flag("use_rslora") ? std::sqrt(tuning_.lora_rank) : 1);
  const Json name = keys.take("base_model_name_or_path");
  keys.check(is_usable_text(name), "base_model_name_or_path", "it must name the base model");
  base_.name = name;
  find_adapted(config);
  if (!std::filesystem::exists(folder / kBaseFile)) return;
  const Json note = read_json_object(folder / kBaseFile, kConfigLimits);
  check_format_version(note, kBaseVersion, folder / kBaseFile);
  require(is_usable_text(note.value("folder", Json())) &&
              is_usable_text(note.value("fingerprint", Json())),
          "{}: it is damaged; restore or remove it", (folder / kBaseFile).string());
  base_.folder = note["folder"].get<std::string>();
  base_.fingerprint = note["fingerprint"];
}

void StoredAdapter::find_adapted(const Json& config) {
  constexpr std::string_view kSuffix = ".lora_A.weight";
  std::set<std::string> targets;
  for (const Json& target : config.value("target_parameters", Json())) {
    if (target.is_string()) targets.insert(target.get<std::string>());
  }
  // A target is the last parts of a name.
  const auto is_target = [&](std::string name) {
    while (!targets.contains(name)) {
      if (name.find('.') == std::string::npos) return false;
      name.erase(0, name.find('.') + 1);
    }
    return true;
  };
  for (const auto& [name, file] : files_.names()) {
    if (!name.starts_with(kPeftPrefix) || !name.ends_with(kSuffix)) continue;
    const std::string module =
        without_last_part(without_last_part(name.substr(kPeftPrefix.size())));
    if (module.ends_with(".experts.base_layer")) {
      tuning_.adapted.insert(without_last_part(module) + ".gate_up_proj");
    } else if (module.ends_with(".experts")) {
      const std::string down = module + ".down_proj";
      tuning_.adapted.insert(is_target(down) ? down : module + ".gate_up_proj");
    } else {
      tuning_.adapted.insert(module + ".weight");
    }
  }
  require(!tuning_.adapted.empty(), "{}: it has no LoRA tensors; is it the right folder?",
          folder_.string());
}

void StoredAdapter::check(const Parameters& parameters) const {
  auto unused = files_.names();
  for (const Parameter& factor : parameters.all()) {
    if (factor.adapts == nullptr) continue;
    const StoredTensor tensor = as_in_peft(factor, tuning_.adapted);
    files_.check(tensor);
    unused.erase(tensor.name);
  }
  if (unused.empty()) return;
  refuse("{}: the model has no place for {}; if the adapter is for this model, merge it with PEFT",
         folder_.string(), unused.begin()->first);
}

void StoredAdapter::load(const Parameters& parameters) const {
  check(parameters);
  for (const Parameter& factor : parameters.all()) {
    if (factor.adapts != nullptr)
      files_.read(as_in_peft(factor, tuning_.adapted), parameters.rank());
  }
}

std::vector<float> StoredAdapter::values(const Parameter& factor) const {
  TensorValues stored = files_.values(as_in_peft(factor, tuning_.adapted));
  std::vector<float> all(factor.shape.elements());
  stored.read(0, all);
  return all;
}

std::string StoredAdapter::fingerprint() const {
  return Checksum().add(fmt::format("{}", tuning_.lora_alpha)).add(files_.fingerprint()).hex();
}

Writers write_adapter(Communicator& comm, const Path& folder, const Parameters& parameters,
                      const Tuning& tuning, const BaseModel& base, DType dtype) {
  std::set<std::string> adapted;
  // Whole names, because PEFT takes a short one such as up_proj to mean the experts' too.
  Json modules = Json::array(), tensors = Json::array();
  for (const Parameter& factor : parameters.all()) {
    if (!factor.is_lora_a()) continue;
    const Parameter& matrix = *factor.adapts;
    adapted.insert(matrix.name);
    const bool is_bare = matrix.shape.rank() == 3 || matrix.name.ends_with(".gate.weight") ||
                         matrix.name.ends_with(".router.weight");
    is_bare ? tensors.push_back(matrix.name) : modules.push_back(matrix.module_name());
  }
  on_leader(comm, "saving", [&] {
    const bool is_whole = tuning.lora_alpha == std::floor(tuning.lora_alpha);
    write_file(folder / kAdapterConfig,
               format_json({{"peft_type", "LORA"},
                            {"task_type", "CAUSAL_LM"},
                            {"base_model_name_or_path", base.name},
                            {"r", tuning.lora_rank},
                            {"lora_alpha", is_whole ? Json(std::llround(tuning.lora_alpha))
                                                    : Json(tuning.lora_alpha)},
                            {"lora_dropout", 0.0},
                            {"bias", "none"},
                            {"inference_mode", true},
                            {"target_modules", modules},
                            {"target_parameters", tensors.empty() ? Json() : tensors}}));
    write_file(folder / kBaseFile, format_json({{kFormatVersionKey, kBaseVersion},
                                                {"folder", base.folder.string()},
                                                {"fingerprint", base.fingerprint}}));
  });
  std::vector<StoredTensor> factors;
  for (const Parameter& factor : parameters.all()) {
    if (factor.adapts != nullptr) factors.push_back(as_in_peft(factor, adapted));
  }
  // PEFT reads no shards.
  return write_tensor_files(comm, folder, kAdapterStem, factors, dtype,
                            std::numeric_limits<Index>::max());
}

}  // namespace turnout
