#include "model/files/source.h"

#include "comm/collectives.h"
#include "core/error.h"
#include "io/checksum.h"
#include "model/initialization.h"

namespace turnout {
namespace {

ModelConfig read_config(const Path& path) {
  return ModelConfig::parse(read_file(path, kConfigLimits.bytes), path);
}

// A checkpoint's tensors are as in memory, so this file keeps the style of the run's source.
constexpr const char* kStyleFile = "turnout_style.json";

FileStyle style_of(const StoredWeights& weights) {
  const Path& folder = weights.folder();
  if (!std::filesystem::exists(folder / kStyleFile)) {
    return TensorFiles::exist(folder, "optimizer") ? FileStyle{} : weights.style();
  }
  const Json stored = read_json_object(folder / kStyleFile, kConfigLimits);
  return {stored.value("fused", Json()) == true, stored.value("repeats_tied_head", Json()) == true};
}

ModelSource open_adapter(const Path& folder, ModelPart part) {
  StoredAdapter adapter(folder);
  const BaseModel& base = adapter.base();
  std::error_code unreadable;
  const bool is_fetched = is_hub_id(base.name) &&
                          std::filesystem::is_directory(base.folder, unreadable) &&
                          StoredWeights::exist(base.folder);
  require(
      is_hub_id(base.name) || std::filesystem::exists(Path(base.name) / "config.json", unreadable),
      "{}: its base model is not at {}; give the new place as base_model_name_or_path in its "
      "adapter_config.json",
      folder.string(), base.name);
  const Path base_folder = is_fetched             ? base.folder
                           : is_hub_id(base.name) ? fetch_from_hub(base.name, part)
                                                  : Path(base.name);
  require(std::filesystem::exists(base_folder / "config.json"),
          "{}: its base, {}, is not a whole model; merge that first", folder.string(), base.name);
  ModelSource source = ModelSource::open_folder(base_folder, part);
  if (is_hub_id(base.name)) source.base.name = base.name;
  source.set_adapter(std::move(adapter));
  return source;
}

}  // namespace

ModelSource ModelSource::open(const std::string& name, ModelPart part) {
  std::error_code unreadable;
  if (turnout::is_preset(name)) {
    require(!std::filesystem::exists(Path(name) / "config.json", unreadable),
            "model: '{0}' is both a preset and a folder here; write ./{0} for the folder, or run "
            "from elsewhere for the preset",
            name);
    return {.config = preset_config(name), .is_preset = true};
  }
  if (std::filesystem::is_directory(name, unreadable)) return open_folder(name, part);
  if (is_hub_id(name)) {
    ModelSource source = open_folder(fetch_from_hub(name, part), part);
    if (!source.adapter) source.base.name = name;
    return source;
  }
  require(std::filesystem::exists(name, unreadable),
          "model: '{}' is not found; give a Hugging Face folder or id, a config.json, or the "
          "preset tiny or small",
          name);
  require(Path(name).extension() != ".safetensors",
          "model: {} is only weights; give the folder that holds it and its config.json", name);
  return {read_config(name)};
}

ModelSource ModelSource::open_folder(const Path& folder, ModelPart part) {
  if (!std::filesystem::exists(folder / "config.json")) {
    if (StoredAdapter::exists(folder)) return open_adapter(folder, part);
    for (const Path& result : {folder / "model", folder / "adapter"}) {
      require(!StoredWeights::exist(result) && !StoredAdapter::exists(result),
              "model: {} is a run's folder; its model is {}", folder.string(), result.string());
    }
  }
  ModelSource source{read_config(folder / "config.json")};
  if (part != ModelPart::config) source.tokenizer = TokenizerFiles(folder);
  if (part != ModelPart::weights) return source;
  source.style = style_of(source.weights.emplace(folder, *source.config.family));
  const Path place = std::filesystem::canonical(folder);
  source.base = {
      place, place,
      Checksum().add(source.config.signature()).add(source.weights->fingerprint()).hex()};
  return source;
}

void ModelSource::set_adapter(StoredAdapter stored) {
  const std::string& wanted = stored.base().fingerprint;
  require(!weights || wanted.empty() || wanted == base.fingerprint,
          "{}: it was trained on other weights than those in {}; restore that model. To use it on "
          "these all the same, remove turnout_base.json from a copy of it",
          stored.folder().string(), base.name);
  config.tuning = stored.tuning();
  if (TokenizerFiles own(stored.folder()); own.kind() != TokenizerFiles::Kind::none)
    tokenizer.update(own);
  adapter = std::move(stored);
}

void ModelSource::set_router(const RouterSettings& given, bool needs_bias) {
  const RouterOptions before = config.router.options;
  config.router.override_with(given, needs_bias);
  const RouterOptions& now = config.router.options;
  adds_bias = now.has_bias && !before.has_bias;
  require(!weights || (now.shared_width == before.shared_width && now.residual == before.residual),
          "router.{} does not match the model's weights; it can be chosen only for a random start",
          now.shared_width == before.shared_width ? "residual" : "shared_width");
}

Index ModelSource::stored_mtp_depth() const {
  Index depth = 0;
  while (weights && weights->has(block_name(config.layers + depth) + "eh_proj.weight")) ++depth;
  return depth;
}

void ModelSource::fill_masters(Context& context, const Parameters& parameters,
                               std::uint64_t seed) const {
  const Index stored_depth = stored_mtp_depth();
  const auto is_stored = [&](const Parameter& parameter) {
    return weights && parameter.adapts == nullptr &&
           config.depth_of(parameter.site) <= stored_depth &&
           !(adds_bias && parameter.kind == ParameterKind::balancing_bias);
  };
  for (const Parameter& parameter : parameters.all()) {
    if (is_stored(parameter)) continue;
    initialize(context, parameter, parameters.rank(), seed,
               static_cast<float>(config.initializer_range));
  }
  std::vector<std::string> unused_blocks;
  for (Index block = config.blocks(); block < config.layers + stored_depth; ++block) {
    unused_blocks.push_back(block_name(block));
  }
  if (weights) weights->load(parameters, is_stored, unused_blocks);
  if (adapter) adapter->load(parameters);
}

std::string ModelSource::fingerprint() const {
  if (!weights) return Checksum().add(config.signature()).add("").hex();
  return adapter ? Checksum().add(base.fingerprint).add(adapter->fingerprint()).hex()
                 : base.fingerprint;
}

void ModelSource::write_description(const Path& folder, DType dtype) const {
  write_file(folder / "config.json", config.to_json(dtype == DType::f32 ? "float32" : "bfloat16"));
  tokenizer.write(folder);
}

Writers ModelSource::write(Communicator& comm, const Path& folder, const Parameters& parameters,
                           DType dtype, WeightForm form) const {
  if (has_lora()) {
    on_leader(comm, "saving", [&] { tokenizer.write(folder); });
    return write_adapter(comm, folder, parameters, config.tuning, base, dtype);
  }
  const bool is_checkpoint = form == WeightForm::checkpoint;
  on_leader(comm, "saving", [&] {
    write_description(folder, dtype);
    if (!is_checkpoint) return;
    write_file(folder / kStyleFile, format_json({{"fused", style.is_fused},
                                                 {"repeats_tied_head", style.repeats_tied_head}}));
  });
  return write_tensor_files(comm, folder, kWeightsStem,
                            is_checkpoint ? checkpoint_tensors(parameters)
                                          : exported_tensors(parameters, *config.family, style),
                            dtype);
}

}  // namespace turnout
