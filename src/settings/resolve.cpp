// Each function here fills in a copy of what was given, in the order in which the defaults depend
// on each other, and leaves a value that was given alone.

#include "settings/resolve.h"
#include <algorithm>
#include <cmath>
#include "core/error.h"
#include "model/model.h"

namespace turnout {
namespace {

template <class Value>
Value unless_given(std::optional<Value>& setting, std::type_identity_t<Value> by_default) {
  if (!setting) setting = by_default;
  return *setting;
}

// A default that follows from a formula is rounded, so that run.json and messages show it briefly.
// Decimal text is the only exact way to round to decimal digits.
double two_digits(double value) { return std::stod(fmt::format("{:.1e}", value)); }

FinetuneSpec resolve_finetune(GivenSettings& s, const ModelSource& model, bool is_resumed) {
  FinetuneSpec finetune = model.config.spec.finetune;
  finetune.freeze = s.freeze;
  if (model.adapter) {
    require(is_resumed || s.lora.targets.empty(),
            "lora.targets is set, but the adapter has its own; leave it out");
    if (s.lora.rank == 0) s.lora.rank = finetune.lora_rank;
    require(s.lora.rank == finetune.lora_rank &&
                unless_given(s.lora.alpha, finetune.lora_alpha) == finetune.lora_alpha,
            "{}: its lora.rank is {} and its lora.alpha {}; keep those, or merge it with 'turnout "
            "export' and start from that",
            model.adapter->folder().string(), finetune.lora_rank, finetune.lora_alpha);
  }
  if (s.lora.rank == 0) {
    require(s.lora.targets.empty() && !s.lora.alpha && s.lora.dropout == 0,
            "lora.{} is set, but lora.rank is not; set that too, as in --lora.rank=16",
            !s.lora.targets.empty() ? "targets"
            : s.lora.alpha          ? "alpha"
                                    : "dropout");
    return finetune;
  }
  require(s.mtp_depth == 0, "an adapter cannot hold MTP layers; leave out mtp.depth or lora.rank");
  require(s.bias_rate == 0,
          "an adapter cannot hold the balancing bias; leave out router.bias_rate or lora.rank");
  finetune.lora_rank = s.lora.rank;
  finetune.lora_alpha = unless_given(s.lora.alpha, 2 * static_cast<double>(s.lora.rank));
  finetune.lora_dropout = s.lora.dropout;
  finetune.lora_targets = s.lora.targets;
  finetune.trains_new_tokens = s.lora.new_tokens;
  return finetune;
}

// In a run without LoRA.
bool has_frozen_experts(ModelSpec spec) {
  if (spec.finetune.freeze.empty()) return false;
  spec.quantization = {};
  Parameters parameters;
  const Model declares(parameters, spec);
  return std::ranges::any_of(parameters.all(), [](const Parameter& each) {
    return is_expert_matrix(each.role) && each.is_frozen;
  });
}

// All of a router that also acts outside training.
auto inference_part(const RouterConfig& router) {
  const RoutingOptions& routing = router.options.evaluation;
  return std::tuple(router.unsupported_by_transformers(), routing.normalize, routing.score,
                    routing.scale, routing.groups, routing.top_groups, routing.group_best,
                    routing.capacity_factor);
}

// Why `quantize` cannot apply to this run's experts, if it cannot.
std::string_view objection_to_quantize(const GivenSettings& s, const ModelSource& model,
                                       const ModelSpec& spec, bool trains) {
  if (spec.moe_layer_count() == 0) return "this model has no routed experts; leave it out";
  if (!trains || s.lora.rank > 0) return "";
  if (!model.is_trained)
    return "a random start has no weights to quantise; give a Hugging Face folder or id as model";
  if (!has_frozen_experts(spec)) {
    return "it applies to frozen experts, and these are trained; set lora.rank or freeze=experts, "
           "or leave it out";
  }
  if (model.config.quantization.format())
    return "the model's files are low-bit already; set lora.rank to keep them so, or leave it out";
  return "";
}

void resolve_quantization(GivenSettings& s, const ModelSource& model, bool trains,
                          ModelSpec& spec) {
  QuantizationSpec quantization{.is_inference = !trains};
  // A checkpoint of a whole model holds dequantised values, so only under LoRA can a resumed run
  // count on the published codes.
  if (!trains || s.lora.rank > 0) quantization.published = model.published_layouts();
  if (const Quantize choice = unless_given(s.quantize, Quantize::none); choice != Quantize::none) {
    const std::string_view objection = objection_to_quantize(s, model, spec, trains);
    require(objection.empty(), "quantize is set, but {}", objection);
    quantization.experts = choice == Quantize::to_8bit ? kQuantized8Bit : kQuantized4Bit;
    // To score as a run did that trained some of its experts, only the others are quantised.
    if (!trains && !s.freeze.empty() && !model.adapter && quantization.published.empty()) {
      spec.finetune.freeze = s.freeze;
      quantization.is_inference = false;
    }
  }
  spec.quantization = std::move(quantization);
}

// Outside training, a model keeps the adapter that it has, whatever the lora settings say.
HfConfig resolve_model(GivenSettings& s, const ModelSource& model, const RunFacts& run) {
  const bool trains = run.purpose == Purpose::train;
  HfConfig config = model.config;
  if (trains) config.spec.finetune = resolve_finetune(s, model, run.is_resumed);
  config.spec.finetune.is_inference = !trains;
  require(s.mtp_depth == 0 || config.takes_mtp(),
          "mtp.depth is not implemented for {}, whose own MTP layers, if any, go to the result "
          "unchanged; leave it out",
          config.model_type());
  config.spec.mtp_depth = s.mtp_depth;
  config.override_router(s.router, trains && s.bias_rate > 0);
  const RouterOptions &before = model.config.router.options, &after = config.router.options;
  require(!model.is_trained ||
              (after.shared_width == before.shared_width && after.residual == before.residual),
          "router.{} does not match the model's weights; it can be chosen only for a random start",
          after.shared_width == before.shared_width ? "residual" : "shared_width");
  require(!trains || s.lora.rank == 0 ||
              inference_part(config.router) == inference_part(model.config.router),
          "an adapter cannot hold a change of router; leave out the router settings that act "
          "outside training, or lora.rank");
  s.router = config.router.settings;
  resolve_quantization(s, model, trains, config.spec);
  return config;
}

DataConfig resolve_data(GivenSettings& s, const ModelSource& model, const RunFacts& run) {
  if (s.chat_date.empty() && model.tokenizer.template_reads_date()) s.chat_date = run.today;
  const bool has_deadline = run.started_at && s.time_limit > 0;
  return {.paths = s.data,
          .chat_date = s.chat_date,
          .holds_out_fraction = s.val_fraction > 0,
          .rules = run.rules,
          .is_resumed = run.is_resumed,
          .deadline = has_deadline ? *run.started_at + s.time_limit : INFINITY,
          .shuffles = s.shuffle && run.purpose == Purpose::train};
}

// Data that has not been read is taken to be preference pairs if dpo.beta is set.
std::optional<double> resolve_dpo(GivenSettings& s, Purpose purpose, const DataFacts& data) {
  if (data.longest_pair ? *data.longest_pair == 0 : !s.dpo_beta) {
    require(!s.dpo_beta || purpose != Purpose::train,
            "dpo.beta is set, but data has no records with chosen and rejected; leave it out");
    return std::nullopt;
  }
  require(s.mtp_depth == 0 || purpose != Purpose::train,
          "DPO does not train multi-token prediction; leave out mtp.depth");
  return unless_given(s.dpo_beta, 0.1);
}

// Under LoRA, enough is held out to show a trend: 2%, but 4 to 32 sequences and at most a tenth.
double default_val_fraction(Index sequences) {
  if (sequences < 4) return 0;
  const auto all = static_cast<double>(sequences);
  return two_digits(std::min(std::clamp(all / 50, 4.0, 32.0) / all, 0.1));
}

PackingConfig resolve_packing(GivenSettings& s, const ModelSource& model, const RunFacts& run,
                              const DataFacts& data, bool has_pairs) {
  const Index positions = model.config.spec.max_positions;
  // In training, a seq_len that was given also truncates chats. In scoring only max_len does.
  if (run.purpose == Purpose::train && !s.max_len) s.max_len = s.seq_len;
  // A trained model has never seen positions past its own, so going there takes a decision.
  require(s.max_len || !model.is_trained || data.longest_chat <= positions,
          "{0}: a chat has {1} tokens, but the model's max_position_embeddings is {2}; shorten it, "
          "or set max_len={2} to cut such chats, or max_len={1} to take them whole",
          data.longest_chat_file.string(), data.longest_chat, positions);
  const Index seq_len = unless_given(s.seq_len, std::min<Index>(positions, 1024));
  const Index max_len = unless_given(s.max_len, std::max(seq_len, data.longest_chat));
  const bool holds_out = !s.val_fraction && s.lora.rank > 0 && !data.has_validation_files;
  return {
      seq_len, max_len,
      unless_given(s.val_fraction,
                   holds_out ? default_val_fraction(data.count({seq_len, max_len}).training) : 0),
      has_pairs ? std::min(data.longest_pair.value_or(2 * max_len), 2 * max_len) : 0};
}

// A packed sequence holds many chats, so a small set of them would be over in a few steps.
Index default_batch(Index chat_sequences) {
  constexpr Index kEnoughSteps = 32;
  Index batch = 8;
  while (batch > 1 && chat_sequences > 0 && chat_sequences < batch * kEnoughSteps) batch /= 2;
  return batch;
}

// Capacities and router losses are taken over each micro-batch. A loss that is a mean over tokens
// or sequences is the same for any size, but only if all sequences are full.
bool follows_microbatch(const ModelSpec& spec, const LossConfig& loss, bool has_full_sequences) {
  using enum RoutingOptions::BalanceLoss;
  if (spec.moe_layer_count() == 0) return false;
  const RoutingOptions& routing = spec.moe.router.training;
  const bool is_mean = routing.balance_loss == sequence || routing.balance_loss == batch;
  return !std::isinf(routing.capacity_factor) ||
         !std::isinf(spec.moe.router.evaluation.capacity_factor) ||
         (loss.aux_weight > 0 && !is_mean) ||
         (!has_full_sequences && (loss.aux_weight > 0 || loss.z_weight > 0));
}

PlannerConfig resolve_planner(GivenSettings& s, Purpose purpose, const PackingConfig& packing,
                              Index chat_sequences) {
  const bool is_microbatch_open = !s.microbatch && purpose == Purpose::train;
  const Index batch = unless_given(s.batch, default_batch(chat_sequences));
  // With frozen weights, activations are most of the memory that can be saved.
  const Index tokens = s.lora.rank > 0 ? 1024 : 4096;
  return {.purpose = purpose,
          .precision = s.precision,
          .seq_len = packing.seq_len,
          .max_len = std::max(packing.max_len, packing.longest_pair),
          .batch = batch,
          .microbatch = unless_given(s.microbatch,
                                     largest_divisor(batch, tokens / packing.longest_sequence())),
          .is_microbatch_open = is_microbatch_open,
          .remat = s.remat,
          .parallel = s.parallel,
          .hardware = s.hardware,
          .moments = s.optimizer.state};
}

TrainerConfig resolve_trainer(GivenSettings& s, bool began_trained, Index batch,
                              const DataFacts::Counts& sequences) {
  const auto steps_for = [&](double epochs) {
    const double samples = std::round(epochs * static_cast<double>(sequences.training));
    return ceil_div(static_cast<Index>(std::clamp(samples, 1.0, 0x1p40)), batch);
  };
  if (s.epochs) s.steps = steps_for(*s.epochs);
  const Index steps = unless_given(s.steps, began_trained ? steps_for(1) : 3000);
  // Under LoRA, scoring a sequence costs half of training it. This keeps it to a tenth of the time.
  const Index min_eval_every = s.lora.rank > 0 ? ceil_div(5 * sequences.validation, batch) : 1;
  return {.steps = steps,
          .eval_every = unless_given(s.eval_every, std::max(ceil_div(steps, 10), min_eval_every)),
          .time_limit = s.time_limit,
          .max_loss_rise = s.max_loss_rise,
          .bias_rate = s.bias_rate,
          .trace = s.trace,
          .patience = s.patience};
}

LrSchedule resolve_lr(GivenSettings& s, bool began_trained, bool is_dpo, Index hidden,
                      Index steps) {
  // Wider models need lower rates: this gives 3e-3 at a hidden size of 128, and 3.75e-4 at 2,048.
  const double from_random = 3e-3 * std::pow(128 / static_cast<double>(hidden), 0.75);
  const double peak = s.lora.rank > 0 ? (is_dpo ? 2e-5 : 2e-4)
                      : began_trained ? (is_dpo ? 1e-6 : 2e-5)
                                      : two_digits(std::min(from_random, 1e-2));
  return {.peak = unless_given(s.optimizer.lr, peak),
          .shape = s.optimizer.schedule,
          .warmup = unless_given(s.optimizer.warmup, std::min<Index>(steps / 20, 2000)),
          .final_ratio = s.optimizer.final_lr_ratio};
}

AdamWConfig resolve_optimizer(GivenSettings& s, bool began_trained) {
  // So small a model, on so small a batch, learns faster with less momentum.
  const double beta1 = !began_trained && s.model == "tiny" && s.shape_setting().empty() ? 0.8 : 0.9;
  return {.beta1 = unless_given(s.optimizer.beta1, beta1),
          .beta2 = s.optimizer.beta2,
          .eps = s.optimizer.eps,
          .weight_decay = s.optimizer.weight_decay,
          .clip = s.optimizer.clip};
}

LossConfig resolve_loss(GivenSettings& s, bool began_trained, const HfConfig& model) {
  // A published config often has no coefficient, but without one a random router soon starves most
  // experts.
  const bool needs_balancing =
      !began_trained && model.aux_loss_coefficient == 0 && s.bias_rate == 0;
  const double coefficient = needs_balancing ? 0.01 : model.aux_loss_coefficient;
  // transformers pools all layers into one auxiliary loss, which is top_k at perfect balance. Ours
  // is summed over the layers, and is 1 for each.
  const Index layers = std::max<Index>(model.spec.moe_layer_count(), 1);
  return {.aux_weight =
              unless_given(s.aux_weight, coefficient * static_cast<double>(model.spec.moe.top_k) /
                                             static_cast<double>(layers)),
          .z_weight = s.z_weight,
          .mtp_weight = s.mtp_weight};
}

}  // namespace

ResolvedSettings resolve(const GivenSettings& given, const ModelSource& model, const RunFacts& run,
                         const DataFacts& data) {
  GivenSettings s = given;
  ResolvedSettings resolved;
  resolved.model = resolve_model(s, model, run);
  resolved.data = resolve_data(s, model, run);
  const std::optional<double> dpo_beta = resolve_dpo(s, run.purpose, data);
  resolved.packing = resolve_packing(s, model, run, data, dpo_beta.has_value());
  const DataFacts::Counts sequences = data.count(resolved.packing);
  resolved.planner = resolve_planner(s, run.purpose, resolved.packing,
                                     data.trains_on_chats ? sequences.training : 0);
  resolved.planner.may_quantize =
      !run.is_resumed &&
      objection_to_quantize(s, model, resolved.model.spec, run.purpose == Purpose::train).empty();
  const Index batch = resolved.planner.batch;
  resolved.sampler = {batch, s.seed, s.shuffle, s.mtp_depth};
  resolved.trainer = resolve_trainer(s, run.began_trained, batch, sequences);
  ModelSpec& spec = resolved.model.spec;
  resolved.lr =
      resolve_lr(s, run.began_trained, dpo_beta.has_value(), spec.hidden, resolved.trainer.steps);
  resolved.optimizer = resolve_optimizer(s, run.began_trained);
  resolved.loss = resolve_loss(s, run.began_trained, resolved.model);
  resolved.loss.dpo_beta = dpo_beta;
  resolved.planner.objective_follows_microbatch =
      follows_microbatch(spec, resolved.loss, !data.trains_on_chats && !dpo_beta);
  resolved.checkpoints = {s.save_every, s.keep_checkpoints,
                          unless_given(s.save_dtype, model.result_type(s.lora.rank > 0))};
  // The saved model describes the lengths that it was trained on.
  if (run.purpose == Purpose::train) {
    spec.max_positions =
        std::max(model.is_preset ? 0 : spec.max_positions, resolved.packing.longest_chat());
  }
  resolved.values = recorded_values(std::move(s));
  return resolved;
}

std::string run_folder_of(const GivenSettings& given) {
  require(!given.data.training.empty(),
          "data is not set; name what to train on, as in --data some.txt");
  if (!given.out.empty()) return given.out;
  const std::string& pattern = given.data.training.front();
  Path name = Path(pattern.substr(0, pattern.find_first_of("*?["))).lexically_normal();
  if (!name.has_filename()) name = name.parent_path();
  const bool is_usable = !name.stem().empty() && !name.stem().string().starts_with('.');
  return Path("runs") / (is_usable ? name.stem() : "run");
}

}  // namespace turnout
