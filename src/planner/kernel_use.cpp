#include "planner/kernel_use.h"

namespace turnout {
namespace {

void use_attention(KernelUse& use, const AttentionShape& shape) {
  if (use.heads > 0) return;
  use.heads = shape.heads;
  use.kv_heads = shape.kv_heads;
  use.head_dim = shape.head_dim;
  use.value_dim = shape.value_dim;
  use.rope_dim = shape.rope_dim;
}

void use_convolution(KernelUse& use, Index taps) {
  if (use.convolution_taps == 0) use.convolution_taps = taps;
  use.has_pointwise = true;
}

void use_recurrence(KernelUse& use, const RecurrenceShape& shape) {
  use_convolution(use, shape.taps);
  if (use.recurrence.heads > 0) return;
  use.recurrence = {shape.heads, shape.key_heads, shape.key_dim, shape.value_dim,
                    shape.has_delta_rule};
}

// There is an overload for each MixerSpec, so a new mixer does not compile until it has its own.
void use_mixer(KernelUse& use, const GqaSpec& gqa) {
  use_attention(use, attention_shape(gqa));
  use.has_sinks |= gqa.has_sinks;
  use.has_pointwise |= gqa.has_output_gate || gqa.clip > 0;
}
void use_mixer(KernelUse& use, const MlaSpec& mla) { use_attention(use, attention_shape(mla)); }
void use_mixer(KernelUse& use, const DeltaNetSpec& net) { use_recurrence(use, net.shape); }
void use_mixer(KernelUse& use, const Mamba2Spec& mamba) { use_recurrence(use, mamba.shape); }
void use_mixer(KernelUse& use, const ShortConvSpec& conv) { use_convolution(use, conv.taps); }

}  // namespace

KernelUse kernel_use(const PlannerConfig& config, const ModelSpec& spec) {
  const MoeSpec& moe = spec.moe;
  KernelUse use{.precision = config.precision,
                .trains = config.trains(),
                .exchanges_tokens = config.parallel.size(Axis::expert) > 1,
                .hidden = spec.hidden,
                .expert_width = moe.experts > 0 ? moe.expert_width : spec.dense_width,
                .experts = moe.experts,
                .lora_rank = spec.finetune.lora_rank,
                .router = config.trains() ? moe.router.training : moe.router.evaluation,
                .vocabulary = spec.vocabulary,
                .activation = spec.feed_forward.activation,
                .has_expert_biases = moe.has_expert_biases,
                .has_pointwise = spec.feed_forward.has_sandwich_norms,
                .logit_soft_cap = static_cast<float>(spec.logit_soft_cap)};
  use.decodes = config.purpose == Purpose::generate;
  use.has_lora_dropout = config.trains() && spec.finetune.lora_dropout > 0;
  use.has_quantized_moments = config.moments == MomentType::quantized;
  if (const auto& published = spec.quantization.published; !published.empty())
    use.quant_formats.push_back(published.begin()->second.format);
  if (spec.quantization.experts) use.quant_formats.push_back(*spec.quantization.experts);
  for (const LayerSpec& layer : spec.layers) {
    if (layer.mixer) std::visit([&](const auto& mixer) { use_mixer(use, mixer); }, *layer.mixer);
  }
  return use;
}

}  // namespace turnout
