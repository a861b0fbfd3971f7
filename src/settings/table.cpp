// Every setting, once. Flags, run files, Python, run.json and --help all follow from this table,
// and scripts/settings_page.py puts it in the manual. The router's rows come from
// nn/moe/router_settings.cpp, because config.json stores them too.

#include "settings/table.h"
#include <fmt/ranges.h>
#include <limits>
#include "io/text.h"
#include "model/limits.h"
#include "planner/hardware.h"

namespace turnout {
namespace {

using Rows = std::vector<Setting>;

Rows input_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  return {
      {"model", compare_content, path(s.model),
       "A Hugging Face folder or id, an adapter, a config.json (random start), or the preset "
       "`tiny` or `small`"},
      {"tokenizer", compare_content, path(s.tokenizer),
       "For a random start: a Hugging Face folder or id, or a tokenizer.json",
       "the one beside a config.json; else bytes"},
      {"data", compare_content, paths(s.data.training),
       "Text, chats or tokens: files, folders or globs"},
      {"data_weights", refuse, positives(s.data.weights),
       "Blend the entries of `data` in these proportions"},
      {"columns", log, strings(s.data.columns),
       "Fields to read, as in `prompt=question,completion=answer`"},
      {"chat_template", log, path(s.chat_template), "A Jinja file for chats", "the model's own"},
      {"chat_date", refuse, date(s.chat_date), "The date that a chat template sees",
       "the run's first day"},
      {"val_data", compare_content, paths(s.data.validation),
       "Validation data, scored whole each time"},
      {"out", ignore, path(s.out), "The run's folder; the same command again resumes it",
       "runs/NAME, after the first `data`"},
      {"from", compare_content, path(s.from),
       "In place of `model`: another run or its checkpoint. The optimiser and step count start "
       "afresh"},
  };
}

Rows shape_rows(PresetShape& shape) {
  using namespace codec;
  using enum OnResume;
  return {
      {"shape.hidden", refuse, integer(shape.hidden, 1, kLargestHidden), "Hidden size",
       "the preset's"},
      {"shape.layers", refuse, integer(shape.layers, 1, kMostLayers), "Decoder layers",
       "the preset's"},
      {"shape.heads", refuse, integer(shape.heads, 1, kMostHeads), "Attention heads",
       "hidden / 64, but at least 4"},
      {"shape.kv_heads", refuse, integer(shape.kv_heads, 1, kMostHeads),
       "Key and value heads (GQA)",
       "the fewest that divide `shape.heads`, but at least 4 and a quarter of them"},
      {"shape.experts", refuse, integer(shape.experts, 1, kMostExperts), "Experts in each layer",
       "the preset's"},
      {"shape.top_k", refuse, integer(shape.top_k, 1, kMostExperts), "Experts for each token",
       "the preset's"},
      {"shape.expert_width", refuse, integer(shape.expert_width, 1, kWidestMlp),
       "An expert's intermediate size", "the preset's, scaled with `shape.hidden`"},
  };
}

Rows length_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  return {
      {"steps", log, integer(s.steps, 1), "Optimiser steps in the whole run",
       "3000 from a random start; else one epoch"},
      {"epochs", log, real(s.epochs, 1e-9, 1e6), "In place of `steps`; it may be fractional"},
  };
}

Rows batch_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  constexpr Index kMostSequences = Index{1} << 24;
  return {
      {"seq_len", refuse, integer(s.seq_len, 1, kMostSequences), "Tokens in a packed sequence",
       "the model's max_position_embeddings, at most 1024"},
      {"max_len", refuse, integer(s.max_len, 1, kMostSequences),
       "Truncate chats to this length. One longer than `seq_len` is its own sequence",
       "`seq_len` if that is given; else no truncation"},
      {"batch", refuse, integer(s.batch, 1, kMostSequences), "Global batch size, in sequences",
       "8; for chats 4, 2 or 1, if an epoch would have under 32 steps"},
      {"microbatch", log_and_resolve, integer(s.microbatch, 1, kMostSequences),
       "Micro-batch size, for gradient accumulation; lower it to save memory. Router losses are "
       "per micro-batch",
       "the largest divisor of `batch` within 4096 tokens at `max_len` (1024 tokens with LoRA), "
       "unless memory or the ranks need another"},
      {"seed", refuse, integer(s.seed, 0, std::numeric_limits<Index>::max()),
       "Seeds initialisation and the data order"},
      {"shuffle", refuse, flag(s.shuffle),
       "Mix the chats that are packed together, and reshuffle the sequences each epoch"},
  };
}

Rows validation_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  return {
      {"val_fraction", refuse, real(s.val_fraction, 0, 1),
       "In place of `val_data`: hold out this fraction of `data`",
       "0; with LoRA 2%, but 4 to 32 sequences and at most a tenth"},
      {"eval_every", log, integer(s.eval_every, 0),
       "Steps between validations. The last step always validates, and with 0 no other does",
       "a tenth of `steps`; with LoRA more, if validating would take a tenth of the time"},
      {"save_every", log, integer(s.save_every, 0), "Steps between checkpoints; 0: ten minutes"},
      {"keep_checkpoints", log, integer(s.keep_checkpoints, 1), "Latest checkpoints to keep"},
      {"time_limit", ignore, duration(s.time_limit),
       "Save and stop within this time, as in `90s`, `45m`, `2h` or `1:30:00`", "no limit"},
      {"max_loss_rise", log, positive_or_infinite(s.max_loss_rise),
       "The run has diverged if its loss stays this far above its best; `inf` never stops it"},
      {"patience", log, integer(s.patience, 0),
       "Early stopping: end the run after so many validations without a new best; 0: never"},
      {"report_to", log, strings(s.report_to), "Also send metrics to `wandb` or `mlflow`", "none"},
  };
}

Rows machine_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  return {
      {"device", log_and_resolve, device_codec(s.hardware.device),
       "`cpu`, `cuda` or `cuda:N`. `auto` takes GPUs if each rank can have one and the run fits, "
       "but a resume stays where it ran"},
      {"experts_device", log_and_resolve,
       one_of<ExpertsDevice>(s.hardware.experts_device, {{"auto", ExpertsDevice::automatic},
                                                         {"cpu", ExpertsDevice::cpu},
                                                         {"same", ExpertsDevice::same}}),
       "Beside a GPU, `cpu` keeps the routed experts, their adapters and their optimiser state on "
       "the host, and `same` on the GPU. `auto` takes `cpu` if only that fits"},
      {"threads", ignore, integer(s.hardware.threads, 0, kMostThreads),
       "Per rank; 0: OMP_NUM_THREADS, or the physical cores that the affinity mask and cgroup "
       "allow"},
      {"memory_limit", ignore, size(s.hardware.memory_limit),
       "Refuse a run whose planned peak on a rank is higher, as in `500MB` or `8GiB`",
       "what is free on its GPU, or a rank's share of the machine or cgroup"},
      {"precision", refuse, float_type(s.precision),
       "`bf16` (mixed precision) or `f32`. Accumulators, master weights, gradients, the residual "
       "stream and router scores are always f32"},
      {"quantize", refuse,
       one_of<Quantize>(
           s.quantize,
           {{"none", Quantize::none}, {"8bit", Quantize::to_8bit}, {"4bit", Quantize::to_4bit}}),
       "`none`, `8bit` or `4bit`: how frozen routed experts are held, unless their files are "
       "low-bit already",
       "none; in `eval` and `generate` on a run, the run's"},
      {"save_dtype", log, stored_type(s.save_dtype),
       "`bf16`, `f16` or `f32`, for the final model or adapter",
       "the source's, but f32 for an adapter on an f16 base; bf16 from a random start"},
  };
}

Rows optimizer_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  using Shape = LrSchedule::Shape;
  auto& adam = s.optimizer;
  return {
      {"optimizer.lr", log, real(adam.lr, 0), "AdamW's peak learning rate",
       "3e-3 x (128 / hidden)^0.75 from a random start; 2e-4 with LoRA; else 2e-5. For DPO, "
       "2e-5 with LoRA; else 1e-6"},
      {"optimizer.schedule", log,
       one_of<Shape>(
           adam.schedule,
           {{"constant", Shape::constant}, {"cosine", Shape::cosine}, {"wsd", Shape::wsd}}),
       "`constant`, `cosine`, or `wsd`: constant, then a linear decay over the last 40%"},
      {"optimizer.warmup", log, integer(adam.warmup, 0), "Linear warm-up steps",
       "5% of `steps`, at most 2000"},
      {"optimizer.final_lr_ratio", log, real(adam.final_lr_ratio, 0, 1),
       "Final learning rate, as a fraction of the peak"},
      {"optimizer.beta1", log, real(adam.beta1, 0, 1), "Decay of the first moment",
       "0.9; 0.8 for `tiny`"},
      {"optimizer.beta2", log, real(adam.beta2, 0, 1), "Decay of the second moment"},
      {"optimizer.eps", log, positive(adam.eps), "AdamW's epsilon"},
      {"optimizer.weight_decay", log, real(adam.weight_decay, 0),
       "Decoupled; norms and biases have none"},
      {"optimizer.clip", log, real(adam.clip, 0), "Largest global gradient norm; 0: no clipping"},
      {"optimizer.state", log,
       one_of<MomentType>(adam.state, {{"f32", MomentType::f32}, {"8bit", MomentType::quantized}}),
       "`f32`, or `8bit`: two bytes for both of Adam's moments, in place of eight"},
  };
}

Rows router_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  Rows rows{
      {"router.aux_weight", refuse, real(s.aux_weight, 0),
       "Weight of the auxiliary (load-balancing) loss",
       "router_aux_loss_coef x top-k / MoE layers, which is transformers' strength. From a random "
       "start a coefficient of 0 counts as 0.01, unless `router.bias_rate` is set"},
      {"router.z_weight", refuse, real(s.z_weight, 0), "Weight of the router z-loss"},
      {"router.bias_rate", refuse, real(s.bias_rate, 0, 1),
       "Update rate of the balancing bias; 0: fixed"},
  };
  for (const RouterSetting& each : router_table(s.router))
    rows.push_back({"router." + each.name, refuse, each.codec, each.help, each.default_text});
  return rows;
}

Rows remat_rows(RematConfig& remat) {
  using namespace codec;
  using enum OnResume;
  return {
      {"remat.save_factor", ignore, real(remat.save_factor, 0),
       "Keep the experts' pre-activations for this multiple of a balanced load; recompute the "
       "rest",
       "2; 0 if memory is short"},
      {"remat.layers", ignore, flag(remat.layers),
       "Activation (gradient) checkpointing of each block", "only if memory is short"},
  };
}

Rows mtp_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  return {
      {"mtp.depth", refuse, integer(s.mtp_depth, 0, 64), "Further tokens to predict"},
      {"mtp.weight", refuse, real(s.mtp_weight, 0), "Weight of their mean loss"},
  };
}

Rows finetuning_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  return {
      {"lora.rank", refuse, integer(s.lora.rank, 0, 4096),
       "Train only LoRA adapters of this rank; 0: none"},
      {"lora.alpha", refuse, real(s.lora.alpha, 1e-9, 1e9), "Adapters are scaled by alpha / rank",
       "twice the rank"},
      {"lora.dropout", refuse, real(s.lora.dropout, 0, 0.99),
       "Probability of dropping each element of an adapter's input in training"},
      {"lora.targets", refuse, strings(s.lora.targets), "Target modules, as in `q_proj,experts`",
       "attention, the experts and other MLPs; also a router that was never trained"},
      {"lora.new_tokens", refuse, flag(s.lora.new_tokens),
       "Also train the rows of added tokens that the data has and the base never trained"},
      {"freeze", refuse, strings(s.freeze), "Modules to freeze, as in `router,embed_tokens`"},
      {"dpo.beta", refuse, real(s.dpo_beta, 1e-9, 1e9),
       "For records with `chosen` and `rejected`: how closely DPO holds to the reference", "0.1"},
  };
}

// parse_settings reads the entries one by one. This shows them all, for a run's record.
Codec sharding_codec(const std::map<std::string, PartitionSpec>& patterns) {
  return {[](const std::string&) { return "a table, as in --sharding.'*.q_proj.weight'='[fsdp]'"; },
          [&patterns] {
            std::vector<std::string> entries;
            entries.reserve(patterns.size());
            for (const auto& [pattern, spec] : patterns)
              entries.push_back(pattern + " = " + format_spec(spec));
            return fmt::format("{}", fmt::join(entries, "; "));
          }};
}

// Products are named in capitals, as in H100.
Codec in_any_case(const Codec& codec) {
  return {[codec](const std::string& text) { return codec.read(lowercase(text)); }, codec.show};
}

Rows parallel_rows(GivenSettings& s) {
  using namespace codec;
  using enum OnResume;
  ParallelConfig& p = s.parallel;
  constexpr std::string_view kPlanned = "the planner's choice";
  const auto axis = [&](Axis which) { return integer(p.size(which), 1, 1 << 20); };
  return {
      {"mesh.stage", log_and_resolve, axis(Axis::stage), "Pipeline-parallel size", kPlanned},
      {"mesh.data", log_and_resolve, axis(Axis::data), "Data-parallel replicas (ZeRO-1)", kPlanned},
      {"mesh.fsdp", log_and_resolve, axis(Axis::fsdp), "FSDP (ZeRO-3) shards of each matrix",
       kPlanned},
      {"mesh.expert", log_and_resolve, axis(Axis::expert), "Expert-parallel size", kPlanned},
      {"mesh.context", log_and_resolve, integer(p.context, 1, 1 << 20),
       "Context-parallel size: the ranks that split each sequence", kPlanned},
      {"expert_copies", log_and_resolve, integer(p.expert_copies, 0, 1 << 20),
       "Copies of busy experts that each rank may hold in each layer", "where it pays"},
      {"expert_copy_cost", log_and_resolve, integer(p.expert_copy_cost, 0, 1 << 30),
       "The routes whose work takes as long as moving one copy", "from its bytes and the link"},
      {"sharding", log_and_resolve, sharding_codec(p.sharding.patterns),
       "As `sharding.PATTERN`: the mesh axes that shard each dimension of those parameters"},
      {"sharding_fill", log_and_resolve,
       one_of<bool>(p.sharding.fills_from_default, {{"replicate", false}, {"default", true}}),
       "For parameters that `sharding` leaves out: `replicate`, or `default`"},
      {"dispatcher", log_and_resolve,
       one_of<Dispatcher>(p.dispatcher, {{"all_to_all", Dispatcher::all_to_all},
                                         {"all_gather", Dispatcher::all_gather}}),
       "Token dispatcher: `all_to_all` or `all_gather`"},
      {"pipeline.schedule", log_and_resolve,
       one_of<PipelineSchedule>(p.schedule, {{"1f1b", PipelineSchedule::one_f_one_b},
                                             {"zero_bubble", PipelineSchedule::zero_bubble}}),
       "`1f1b` or `zero_bubble`", kPlanned},
      {"pipeline.chunks", log_and_resolve, integer(p.chunks, 1, 4096),
       "Virtual stages on each rank; above 1 they interleave", kPlanned},
      {"pipeline.layers", log_and_resolve, integers(p.layers),
       "Layers in each virtual stage, as in `3,3,2`; `auto` balances them by cost", "auto"},
      {"overlap", ignore, flag_or_auto(p.overlap),
       "Overlap all-to-all with another micro-batch's compute"},
      {"delay_wgrad", ignore, flag_or_auto(p.delay_wgrad),
       "Overlap transfers with weight gradients"},
      {"comm.timeout", ignore, duration(s.comm_timeout),
       "Give up on other ranks after so many seconds, or a time such as `2h`"},
      {"trace", ignore, flag_or_path(s.trace, ".json", kTraceInOut),
       "Write a timeline of the last steps to trace.json in `out`, or to this .json file", "false"},
  };
}

Rows assumption_rows(HardwareConfig& hardware) {
  using namespace codec;
  using enum OnResume;
  return {
      {"hardware", ignore, in_any_case(choice(hardware.name, hardware_names())),
       "`a100`, `h100`, `h200`, `b200`, `gb300` or `rtx4090`. `auto` is the machine at hand, and "
       "`local` also holds `plan` to its memory"},
      {"gflops", ignore, positive(hardware.gflops), "What a rank sustains in large GEMMs",
       "the hardware's"},
      {"link", ignore, speed(hardware.link),
       "What a rank sends to other nodes in a second, as in `100Gbit` or `12GB`. On one node, "
       "without `hardware` or `node_link`, it joins that node's ranks",
       "the hardware's; 10Gbit between CPUs"},
      {"node_link", ignore, speed(hardware.node_link), "The same within a node", "the hardware's"},
      {"ranks_per_node", ignore, integer(hardware.ranks_per_node, 1, 1 << 20),
       "Neighbouring ranks that `node_link` joins", "those on one host; in `plan`, the hardware's"},
  };
}

}  // namespace

std::string GivenSettings::shape_setting() const {
  PresetShape copy = shape;
  for (const Setting& setting : shape_rows(copy)) {
    if (setting.value()) return setting.name;
  }
  return "";
}

std::vector<Setting> settings_table(GivenSettings& given) {
  Rows table;
  const auto add = [&](const Setting::Section& section, Rows rows) {
    for (Setting& row : rows) table.emplace_back(std::move(row)).section = section;
  };
  add({"Model and data"}, input_rows(given));
  add({"Shape of a preset"}, shape_rows(given.shape));
  add({.title = "Length of the run", .implies_training = true}, length_rows(given));
  add({"Batches"}, batch_rows(given));
  add({"Validating and saving"}, validation_rows(given));
  add({"Machine and precision"}, machine_rows(given));
  add({.title = "Optimiser", .implies_training = true}, optimizer_rows(given));
  add({"Router"}, router_rows(given));
  add({"Recomputation"}, remat_rows(given.remat));
  add({"Multi-token prediction"}, mtp_rows(given));
  add({.title = "Fine-tuning", .implies_training = true}, finetuning_rows(given));
  add({"Ranks"}, parallel_rows(given));
  add({"What the planner assumes"}, assumption_rows(given.hardware));
  return table;
}

}  // namespace turnout
