// Komatsuzaki et al., Sparse Upcycling.

#include <algorithm>

#include "backend/factory.h"
#include "core/error.h"
#include "hf/convert/conversions.h"
#include "hf/tokenizers/tokenizer.h"
#include "model/model.h"
#include "ops/elementwise.h"

namespace turnout {
namespace {

// Qwen2-MoE must have a shared expert. It starts narrow, and with no effect.
constexpr Index kIdleSharedWidth = 64;

// Mixtral has no dense layers, and Qwen2-MoE without biases has Llama's attention.
const Family& sparse_family_for(const ModelConfig& dense, const Upcycling& options) {
  if (dense.family->name == "qwen3") return *Family::find("qwen3_moe");
  return *Family::find(dense.family->name == "llama" && options.every == 1 ? "mixtral"
                                                                           : "qwen2_moe");
}

ModelConfig sparse_config(const ModelConfig& dense, const Upcycling& options, const Path& origin) {
  const Family& family = sparse_family_for(dense, options);
  Json keys = dense.family->defaults();
  keys.update(Json::parse(dense.source));
  for (const char* key :
       {"architectures", "auto_map", "attention_bias", "mlp_bias", "is_llama_config", "layer_types",
        "sliding_window", "use_sliding_window", "rope_theta", "_name_or_path"}) {
    keys.erase(key);
  }
  const AttentionConfig& attention = dense.attention;
  keys.update({{"model_type", family.name},
               {"head_dim", attention.head_dim},
               {"num_experts_per_tok", options.top_k},
               {"router_aux_loss_coef", 0.01},
               {family.name == "mixtral" ? "num_local_experts" : "num_experts", options.experts}});
  if (!keys.contains(Json::json_pointer("/rope_parameters/rope_theta")))
    keys["rope_theta"] = attention.rope.theta;
  if (family.name != "mixtral") {
    keys.update({{"moe_intermediate_size", dense.dense_width},
                 {"norm_topk_prob", true},
                 {"decoder_sparse_step", options.every}});
    if (const Index window = std::ranges::max(attention.windows); window > 0)
      keys.update({{"use_sliding_window", true}, {"sliding_window", window}});
  }
  if (family.name == "qwen3_moe") keys["attention_bias"] = attention.input_bias;
  if (family.name == "qwen2_moe") {
    keys.update({{"qkv_bias", attention.input_bias},
                 {"shared_expert_intermediate_size", kIdleSharedWidth}});
    for (const Index window : attention.windows)
      keys["layer_types"].push_back(window > 0 ? "sliding_attention" : "full_attention");
  }
  ModelConfig sparse = ModelConfig::parse(keys.dump(), origin);
  require(sparse.attention == attention,
          "{}: {} cannot express this model's {}, so it cannot be upcycled", origin.string(),
          family.name,
          sparse.attention.windows == attention.windows ? "attention biases"
                                                        : "mix of sliding and full attention");
  return sparse;
}

// Those matrices end to end, over and over.
StoredWeights::Reader repeating(const std::vector<const Parameter*>& matrices,
                                const StoredWeights& weights) {
  std::vector<float> once;
  for (const Parameter* matrix : matrices) {
    once.resize(once.size() + matrix->shape.elements());
    weights.reader (*matrix)(0, std::span(once).last(matrix->shape.elements()));
  }
  return [once = std::move(once)](Index first, std::span<float> values) {
    for (float& value : values) value = once[first++ % std::ssize(once)];
  };
}

}  // namespace

std::string write_upcycled(const ModelSource& dense, const Upcycling& options,
                           const Destination& destination) {
  require(dense.weights && !dense.adapter,
          "model: upcycling needs a whole trained model; give a Hugging Face folder or id");
  require(dense.config.experts == 0 && dense.config.top_k == 0,
          "model: {} is already an MoE; give a llama, qwen2 or qwen3", dense.config.family->name);
  require(options.top_k <= options.experts, "top_k is {}; it cannot exceed the {} experts",
          options.top_k, options.experts);
  require(options.every <= dense.config.layers, "every is {}, but the model has only {} layers",
          options.every, dense.config.layers);
  ModelSource sparse{
      .config = sparse_config(dense.config, options, dense.weights->folder() / "config.json"),
      .tokenizer = dense.tokenizer,
      .style = dense.style};
  Parameters before, after;
  const Model declares_before(before, dense.config), declares_after(after, sparse.config);
  const std::vector<std::string> unused = dense.check(before);
  if (dense.tokenizer.has_own_vocabulary())
    sparse.tokenizer.replace(
        Tokenizer(dense, "").files_for(std::string(sparse.config.family->name)));
  std::map<std::string, const Parameter*> named;
  for (const Parameter& parameter : before.all()) named[parameter.name] = &parameter;

  Context context = cpu_context();
  write_converted(
      sparse, after, *dense.weights, unused, destination,
      [&](const Parameter& parameter) -> StoredWeights::Reader {
        if (named.contains(parameter.name)) return dense.weights->reader(*named.at(parameter.name));
        const auto of_mlp = [&](const char* name) {
          return named.at(fmt::format("{}mlp.{}.weight", block_name(parameter.site.layer), name));
        };
        if (parameter.name.ends_with(".experts.down_proj"))
          return repeating({of_mlp("down_proj")}, *dense.weights);
        if (parameter.shape.ndim() == 3)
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
