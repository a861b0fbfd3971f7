// Komatsuzaki et al., Sparse Upcycling.

#include <algorithm>

#include "backend/factory.h"
#include "core/error.h"
#include "core/plural.h"
#include "hf/convert/conversions.h"
#include "hf/tokenizers/tokenizer.h"
#include "hf/weights/plain_parameters.h"
#include "ops/elementwise.h"

namespace turnout {
namespace {

// Qwen2-MoE must have a shared expert. It starts narrow, and with no effect.
constexpr Index kIdleSharedWidth = 64;

// Mixtral has no dense layers, and Qwen2-MoE without biases has Llama's attention.
const Family& sparse_family_for(const HfConfig& dense, const Upcycling& options) {
  if (dense.family->name == "qwen3") return *Family::find("qwen3_moe");
  return *Family::find(dense.family->name == "llama" && options.every == 1 ? "mixtral"
                                                                           : "qwen2_moe");
}

// The families that are upcycled have GQA in all their layers.
const GqaSpec& gqa_of(const LayerSpec& layer) { return std::get<GqaSpec>(layer.mixer.value()); }

std::vector<Index> windows_of(const ModelSpec& spec) {
  std::vector<Index> windows(spec.layers.size());
  std::ranges::transform(spec.layers, windows.begin(),
                         [](const LayerSpec& layer) { return gqa_of(layer).sliding_window; });
  return windows;
}

HfConfig sparse_config(const HfConfig& dense, const Upcycling& options, const Path& origin) {
  const Family& family = sparse_family_for(dense, options);
  Json keys = HfConfig::defaults_of(*dense.family);
  keys.update(Json::parse(dense.source));
  for (const char* key :
       {"architectures", "auto_map", "attention_bias", "mlp_bias", "is_llama_config", "layer_types",
        "sliding_window", "use_sliding_window", "rope_theta", "_name_or_path"}) {
    keys.erase(key);
  }
  const GqaSpec& attention = gqa_of(dense.spec.layers.front());
  const std::vector<Index> windows = windows_of(dense.spec);
  keys.update({{"model_type", family.name},
               {"head_dim", attention.head_dim},
               {"num_experts_per_tok", options.top_k},
               {"router_aux_loss_coef", 0.01},
               {family.name == "mixtral" ? "num_local_experts" : "num_experts", options.experts}});
  if (!keys.contains(Json::json_pointer("/rope_parameters/rope_theta")))
    keys["rope_theta"] = attention.rope.theta;
  if (family.name != "mixtral") {
    keys.update({{"moe_intermediate_size", dense.spec.dense_width},
                 {"norm_topk_prob", true},
                 {"decoder_sparse_step", options.every}});
    if (const Index window = std::ranges::max(windows); window > 0)
      keys.update({{"use_sliding_window", true}, {"sliding_window", window}});
  }
  if (family.name == "qwen3_moe") keys["attention_bias"] = attention.qkv_bias;
  if (family.name == "qwen2_moe") {
    keys.update(
        {{"qkv_bias", attention.qkv_bias}, {"shared_expert_intermediate_size", kIdleSharedWidth}});
    for (const Index window : windows)
      keys["layer_types"].push_back(window > 0 ? "sliding_attention" : "full_attention");
  }
  HfConfig sparse = HfConfig::parse(keys.dump(), origin);
  require(std::ranges::equal(sparse.spec.layers, dense.spec.layers, {}, &LayerSpec::mixer,
                             &LayerSpec::mixer),
          "{}: {} cannot express this model's {}, so it cannot be upcycled", origin.string(),
          family.name,
          windows_of(sparse.spec) == windows ? "attention biases"
                                             : "mix of sliding and full attention");
  return sparse;
}

// Reads as those matrices end to end, repeated once for each expert.
ValueReader repeating(const std::vector<const Parameter*>& matrices, const StoredWeights& weights) {
  std::vector<float> once;
  for (const Parameter* matrix : matrices) {
    once.resize(once.size() + matrix->shape.elements());
    weights.reader (*matrix)(0, std::span(once).last(matrix->shape.elements()));
  }
  return [once = std::move(once)](Index first, std::span<float> values) {
    read_by_blocks(std::ssize(once), first, values, [&](Index, Index at, std::span<float> part) {
      std::copy_n(&once[at], part.size(), part.begin());
    });
  };
}

}  // namespace

std::string write_upcycled(const ModelSource& dense, const Upcycling& options,
                           const Destination& destination) {
  require(dense.weights && !dense.adapter,
          "model: upcycling needs a whole trained model; give a Hugging Face folder or id");
  require(dense.config.spec.moe_layer_count() == 0,
          "model: {} is already an MoE; give a llama, qwen2 or qwen3", dense.config.family->name);
  const std::string_view family = dense.config.family->name;
  require(family == "llama" || family == "qwen2" || family == "qwen3",
          "model: {} cannot be upcycled; give a llama, qwen2 or qwen3", dense.config.model_type());
  require(options.top_k <= options.experts, "top_k is {}; it cannot exceed the {} experts",
          options.top_k, options.experts);
  require(options.every <= dense.config.spec.layer_count(),
          "every is {}, but the model has only {}", options.every,
          plural(dense.config.spec.layer_count(), "layer"));
  ModelSource sparse{
      .config = sparse_config(dense.config, options, dense.weights->folder() / "config.json"),
      .tokenizer = dense.tokenizer,
      .style = dense.style};
  const PlainParameters before(dense.config.spec), after(sparse.config.spec);
  const std::vector<std::string> unused = dense.check(before);
  if (dense.tokenizer.has_own_vocabulary())
    sparse.tokenizer.replace(Tokenizer(dense.tokenizer, dense.config.family->name, "")
                                 .files_for(std::string(sparse.config.family->name)));
  std::map<std::string, const Parameter*> named;
  for (const Parameter& parameter : before.all()) named[parameter.name] = &parameter;

  Context context = cpu_context();
  const Provenance provenance{
      .base = dense.base.hub_id(),
      .conversion =
          "It is upcycled: each expert is a copy of a dense MLP, and the routers are random."};
  write_converted(
      sparse, after, *dense.weights, unused, provenance, destination,
      [&](const Parameter& parameter) -> ValueReader {
        if (named.contains(parameter.name)) return dense.weights->reader(*named.at(parameter.name));
        const auto of_mlp = [&](const char* name) {
          return named.at(fmt::format("{}mlp.{}.weight",
                                      dense.config.spec.block_name(parameter.node.layer), name));
        };
        if (parameter.role == Role::expert_down)
          return repeating({of_mlp("down_proj")}, *dense.weights);
        if (parameter.role == Role::expert_gate_up)
          return repeating({of_mlp("gate_proj"), of_mlp("up_proj")}, *dense.weights);
        const bool is_zero = parameter.name.ends_with("shared_expert.down_proj.weight");
        return [&, is_zero](Index first, std::span<float> values) {
          fill_normal(context, {values.data(), DType::f32, {std::ssize(values)}},
                      CounterRng(options.seed, 0, parameter.name), is_zero ? 0 : 0.02F, first);
        };
      });
  return sparse.config.summary(after.count());
}

}  // namespace turnout
