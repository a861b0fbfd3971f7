#include "model/source.h"

#include <algorithm>
#include <array>

#include "comm/collectives.h"
#include "core/error.h"
#include "io/checksum.h"
#include "model/initialization.h"

namespace turnout {
namespace {

struct Preset {
  std::string_view name;
  Index hidden, layers, heads, kv_heads, experts, top_k, expert_width, positions;
  double initializer_range;
};

// Both read bytes. tiny is sized to learn the most from a megabyte of text in three minutes on
// two slow cores, where more steps beat more parameters.
constexpr std::array<Preset, 2> kPresets{
    {{"tiny", 64, 4, 4, 4, 8, 2, 64, 128, 0.1}, {"small", 512, 8, 8, 4, 32, 4, 256, 512, 0.03}}};

ModelConfig config_of(const Preset& p) {
  return ModelConfig::parse(
      fmt::format(R"({{"model_type": "qwen3_moe", "vocab_size": 256, "hidden_size": {},
        "num_hidden_layers": {}, "num_attention_heads": {}, "num_key_value_heads": {},
        "head_dim": {}, "num_experts": {}, "num_experts_per_tok": {}, "moe_intermediate_size": {},
        "intermediate_size": {}, "max_position_embeddings": {}, "norm_topk_prob": true,
        "tie_word_embeddings": false, "hidden_act": "silu", "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0, "initializer_range": {}, "router_aux_loss_coef": 0.02}})",
                  p.hidden, p.layers, p.heads, p.kv_heads, p.hidden / p.heads, p.experts, p.top_k,
                  p.expert_width, p.top_k * p.expert_width, p.positions, p.initializer_range),
      p.name);
}

ModelConfig read_config(const Path& path) {
  return ModelConfig::parse(read_file(path, Index{16} << 20), path);
}

}  // namespace

bool is_preset(std::string_view name) {
  return std::ranges::count(kPresets, name, &Preset::name) > 0;
}

ModelSource ModelSource::open(const std::string& name) {
  std::error_code unreadable;
  if (const auto* preset = std::ranges::find(kPresets, name, &Preset::name);
      preset != kPresets.end()) {
    require(!std::filesystem::exists(Path(name) / "config.json", unreadable),
            "model: '{0}' is both a preset and a folder here; write ./{0} for the folder, or run "
            "from elsewhere for the preset",
            name);
    return {config_of(*preset), {}, {}, true};
  }
  if (std::filesystem::is_directory(name, unreadable)) return open_folder(name);
  require(std::filesystem::exists(name, unreadable),
          "model: '{}' is not found; give a downloaded Hugging Face folder, a config.json, or the "
          "preset tiny or small",
          name);
  require(Path(name).extension() != ".safetensors",
          "model: {} is only weights; give the folder that holds it and its config.json", name);
  return {read_config(name), {}, {}, false};
}

ModelSource ModelSource::open_folder(const Path& folder) {
  require(std::filesystem::exists(folder / "config.json") ||
              !std::filesystem::exists(folder / "model" / "config.json"),
          "model: {} is a run's folder; its model is {}", folder.string(),
          (folder / "model").string());
  return {read_config(folder / "config.json"), TokenizerFiles(folder), StoredWeights(folder),
          false};
}

ModelSource ModelSource::open_config(const std::string& name) {
  std::error_code unreadable;
  const bool is_folder =
      !turnout::is_preset(name) && std::filesystem::is_directory(name, unreadable);
  return is_folder ? ModelSource{read_config(Path(name) / "config.json"), {}, {}} : open(name);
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
    return weights && config.depth_of(parameter.site) <= stored_depth &&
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
}

std::string ModelSource::fingerprint() const {
  return Checksum().add(config.signature()).add(weights ? weights->fingerprint() : "").hex();
}

Writers ModelSource::write(Communicator& comm, const Path& folder, const Parameters& parameters,
                           DType dtype, WeightForm form) const {
  on_leader(comm, "saving", [&] {
    write_file(folder / "config.json",
               config.to_json(dtype == DType::f32 ? "float32" : "bfloat16"));
    tokenizer.write(folder);
  });
  return write_tensor_files(comm, folder, kWeightsStem, stored_weights(parameters, form), dtype);
}

}  // namespace turnout
