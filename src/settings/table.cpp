// Every setting, once. --help prints this table, and scripts/settings_page.py puts that in the
// manual.

#include <fmt/ranges.h>

#include <limits>

#include "io/codecs.h"
#include "settings/given.h"

namespace turnout {
namespace {

using Rows = std::vector<Setting>;

Rows input_rows(Options& o) {
  using namespace codec;
  using enum OnResume;
  return {
      {"model", compare_content, path(o.model),
       "A Hugging Face folder or id, an adapter, a config.json (random start), or the preset "
       "`tiny` or `small`"},
      {"data", compare_content, paths(o.data), "Text, chats or tokens: files, folders or globs"},
      {"data_weights", refuse, positives(o.data_weights),
       "Blend the entries of `data` in these proportions"},
      {"columns", log, strings(o.columns),
       "Which fields to read, as in `prompt=question,completion=answer`"},
      {"chat_template", log, path(o.chat_template), "A Jinja file for chats", "the model's own"},
      {"chat_date", refuse, date(o.chat_date), "The date that a chat template sees",
       "the run's first day"},
      {"val_data", compare_content, paths(o.val_data), "Data to validate on, all of it each time"},
      {"out", ignore, path(o.out), "The run's folder; the same command again resumes it",
       "runs/NAME, after the first `data`"},
      {"from", compare_content, path(o.from),
       "In place of `model`: another run, or one of its checkpoints. The optimiser and the steps "
       "start afresh"},
  };
}

Rows length_rows(Options& o) {
  using namespace codec;
  using enum OnResume;
  return {
      {"steps", log, integer(o.steps, 1), "Optimiser steps in the whole run",
       "3000 from a random start; else one epoch"},
      {"epochs", log, real(o.epochs, 1e-9, 1e6),
       "In place of `steps`: passes over the data, or a fraction of one"},
  };
}

Rows batch_rows(Options& o) {
  using namespace codec;
  using enum OnResume;
  constexpr Index kMostSequences = Index{1} << 24;
  return {
      {"seq_len", refuse, integer(o.seq_len, 1, kMostSequences),
       "Tokens that are packed into a sequence",
       "the model's max_position_embeddings, at most 1024"},
      {"max_len", refuse, integer(o.max_len, 1, kMostSequences),
       "Cut chats to this many tokens. One that is longer than `seq_len` is a sequence of its own",
       "`seq_len` if that is given; else no chat is cut"},
      {"batch", refuse, integer(o.batch, 1, kMostSequences), "Sequences in a step, over all ranks",
       "8; for chats 4, 2 or 1, if an epoch would have under 32 steps"},
      {"microbatch", log, integer(o.microbatch, 1, kMostSequences),
       "Sequences in a pass on one rank; lower it to save memory. Router losses are taken over "
       "each pass",
       "the largest divisor of `batch` within 4096 tokens at `max_len`; with LoRA 1024"},
      {"seed", refuse, integer(o.seed, 0, std::numeric_limits<Index>::max()),
       "Decides the random start and the order of the data"},
      {"shuffle", refuse, flag(o.shuffle), "Take sequences in a new random order each epoch"},
  };
}

Rows upkeep_rows(Options& o) {
  using namespace codec;
  using enum OnResume;
  return {
      {"val_fraction", refuse, real(o.val_fraction, 0, 1),
       "In place of `val_data`: hold out this part of `data`",
       "0; with LoRA 2%, but 4 to 32 sequences and at most a tenth"},
      {"eval_every", log, integer(o.eval_every, 0),
       "Steps between validations. The last step always validates, and with 0 no other does",
       "a tenth of `steps`; with LoRA more, if validating would take a tenth of the time"},
      {"save_every", log, integer(o.save_every, 0), "Steps between checkpoints; 0: ten minutes"},
      {"keep_checkpoints", log, integer(o.keep_checkpoints, 1), "How many of the latest to keep"},
      {"time_limit", ignore, duration(o.time_limit),
       "Save and stop within this time, as in `90s`, `45m`, `2h` or `1:30:00`", "no limit"},
      {"max_loss_rise", log, positive_or_infinite(o.max_loss_rise),
       "The run has diverged if its loss stays this far above its best; `inf` never stops it"},
  };
}

Rows machine_rows(Options& o) {
  using namespace codec;
  using enum OnResume;
  return {
      {"device", log_afresh, device_codec(o.device),
       "`cpu`, `cuda` or `cuda:N`. `auto` takes GPUs if each rank can have one and the run fits, "
       "but a resume stays where it ran"},
      {"threads", ignore, integer(o.threads, 0, 1024),
       "For each rank; 0: OMP_NUM_THREADS, or else the cores that the affinity mask and the cgroup "
       "allow"},
      {"memory_limit", ignore, size(o.memory_limit),
       "Refuse a run whose planned peak on a rank is higher, as in `500MB` or `8GiB`",
       "what is free on its GPU, or a rank's share of the machine or cgroup"},
      {"precision", refuse, float_type(o.precision),
       "`bf16` or `f32` operands. Sums, master weights, gradients, the residual stream and router "
       "scores are always f32"},
      {"save_dtype", log, stored_type(o.save_dtype),
       "`bf16`, `f16` or `f32`, for the model or adapter that is left",
       "the source's, but f32 for an adapter of f16; bf16 from a random start"},
  };
}

Rows optimizer_rows(OptimizerOptions& adam) {
  using namespace codec;
  using enum OnResume;
  return {
      {"optimizer.lr", log, real(adam.lr, 0), "AdamW's peak learning rate",
       "3e-3 x (128 / hidden)^0.75 from a random start; 2e-4 with LoRA; else 2e-5"},
      {"optimizer.schedule", log, choice(adam.schedule, {"constant", "cosine", "wsd"}),
       "`constant`, `cosine`, or `wsd`: constant, then a linear decay over the last 40%"},
      {"optimizer.warmup", log, integer(adam.warmup, 0), "Steps over which the rate rises",
       "5% of `steps`, at most 2000"},
      {"optimizer.final_lr_ratio", log, real(adam.final_lr_ratio, 0, 1),
       "The part of the peak rate that a decay ends at"},
      {"optimizer.beta1", log, real(adam.beta1, 0, 1), "Decay of the gradient's mean",
       "0.9; 0.8 for `tiny`"},
      {"optimizer.beta2", log, real(adam.beta2, 0, 1), "Decay of its mean square"},
      {"optimizer.eps", log, positive(adam.eps), "Added to the root of the mean square"},
      {"optimizer.weight_decay", log, real(adam.weight_decay, 0),
       "For tensors of two or more axes"},
      {"optimizer.clip", log, real(adam.clip, 0), "Largest global gradient norm; 0: no clipping"},
  };
}

Rows router_rows(Options& o) {
  using namespace codec;
  using enum OnResume;
  Rows rows{
      {"router.aux_weight", refuse, real(o.aux_weight, 0), "Multiplies the balance loss",
       "router_aux_loss_coef x top-k / MoE layers, which is transformers' strength. From a random "
       "start a coefficient of 0 counts as 0.01, unless `router.bias_rate` is set"},
      {"router.z_weight", refuse, real(o.z_weight, 0), "Multiplies the z-loss"},
      {"router.bias_rate", refuse, real(o.bias_rate, 0, 1),
       "Step of the balancing bias; 0: it stays"},
  };
  for (const RouterSetting& each : router_settings_of(o.router))
    rows.push_back({"router." + each.name, refuse, each.codec, each.help, each.usual});
  return rows;
}

Rows remat_rows(Remat& remat) {
  using enum OnResume;
  return {
      {"remat.save_factor", ignore, codec::real(remat.save_factor, 0),
       "Keep the experts' pre-activations for this multiple of an even load; recompute the rest"},
      {"remat.layers", ignore, codec::flag(remat.layers),
       "Keep only each block's input, and recompute the block"},
  };
}

Rows prediction_rows(Options& o) {
  using enum OnResume;
  return {
      {"mtp.depth", refuse, codec::integer(o.mtp_depth, 0, 64), "Further tokens to predict"},
      {"mtp.weight", refuse, codec::real(o.mtp_weight, 0), "Multiplies their mean loss"},
  };
}

Rows tuning_rows(Options& o) {
  using namespace codec;
  using enum OnResume;
  return {
      {"lora.rank", refuse, integer(o.lora_rank, 0, 4096),
       "Train only adapters of this rank; 0: none"},
      {"lora.alpha", refuse, real(o.lora_alpha, 1e-9, 1e9), "Adapters are scaled by alpha / rank",
       "twice the rank"},
      {"lora.targets", refuse, strings(o.lora_targets),
       "What gets adapters, as in `q_proj,experts`",
       "attention, the experts and other MLPs; also a router that was never trained"},
      {"lora.new_tokens", refuse, flag(o.lora_new_tokens),
       "Also train the rows of added tokens that the data has and the base never trained"},
      {"freeze", refuse, strings(o.freeze), "What is not trained, as in `router,embed_tokens`"},
  };
}

// Entries are read by parse_options. This shows them all, for a run's record.
Codec sharding_table(const std::map<std::string, Spec>& patterns) {
  return {[](const std::string&) { return "a table, as in --sharding.'*.q_proj.weight'='[fsdp]'"; },
          [&patterns] {
            std::vector<std::string> entries;
            entries.reserve(patterns.size());
            for (const auto& [pattern, spec] : patterns)
              entries.push_back(pattern + " = " + format_spec(spec));
            return fmt::format("{}", fmt::join(entries, "; "));
          }};
}

Rows layout_rows(Options& o) {
  using namespace codec;
  using enum OnResume;
  const auto ranks = [&](Axis axis) { return integer(o.mesh.size(axis), 1, 1 << 20); };
  return {
      {"mesh.stage", log_afresh, ranks(Axis::stage), "Stages of the pipeline"},
      {"mesh.data", log_afresh, ranks(Axis::data), "Copies of the model",
       "the ranks that are left"},
      {"mesh.fsdp", log_afresh, ranks(Axis::fsdp), "Ranks that split each matrix"},
      {"mesh.expert", log_afresh, ranks(Axis::expert), "Ranks that share out the experts"},
      {"sharding", log_afresh, sharding_table(o.sharding),
       "As `sharding.PATTERN`: the axes that split each dimension of those parameters"},
      {"sharding_fill", log_afresh, choice(o.sharding_fill, {"replicate", "default"}),
       "For parameters that `sharding` leaves out: `replicate`, or `default`"},
      {"dispatcher", log_afresh, choice(o.dispatcher, {"all_to_all", "all_gather"}),
       "How tokens reach experts: `all_to_all` or `all_gather`"},
      {"pipeline.schedule", log_afresh, choice(o.pipeline_schedule, {"1f1b", "zero_bubble"}),
       "`1f1b` or `zero_bubble`"},
      {"pipeline.chunks", log_afresh, integer(o.pipeline_chunks, 1, 4096),
       "Parts of the model on each stage; above 1 they interleave"},
      {"pipeline.layers", log_afresh, integers(o.pipeline_layers),
       "Layers in each part, as in `3,3,2`; `auto` balances them by cost", "auto"},
      {"overlap", ignore, flag_or_auto(o.overlap),
       "Hide each pass's exchanges behind another pass"},
      {"delay_wgrad", ignore, flag_or_auto(o.delay_wgrad),
       "Hide transfers behind weight gradients"},
      {"comm.timeout", ignore, duration(o.comm_timeout),
       "Give up on other ranks after so many seconds, or a time such as `2h`"},
      {"trace", ignore, flag_or_path(o.trace, ".json", kTraceInOut),
       "Write a timeline of the last steps to trace.json in `out`, or to this .json file", "false"},
  };
}

}  // namespace

std::vector<Setting> settings_of(Options& options) {
  Rows table;
  const auto add = [&](const Setting::Section& section, Rows rows) {
    for (Setting& row : rows) table.emplace_back(std::move(row)).section = section;
  };
  add({"Model and data"}, input_rows(options));
  add({.title = "Length of the run", .implies_training = true}, length_rows(options));
  add({"Batches"}, batch_rows(options));
  add({"Validating and saving"}, upkeep_rows(options));
  add({"Machine and precision"}, machine_rows(options));
  add({.title = "Optimiser", .implies_training = true}, optimizer_rows(options.optimizer));
  add({"Router"}, router_rows(options));
  add({"Recomputation"}, remat_rows(options.remat));
  add({"Multi-token prediction"}, prediction_rows(options));
  add({.title = "Fine-finetune", .implies_training = true}, tuning_rows(options));
  add({"Ranks"}, layout_rows(options));
  return table;
}

}  // namespace turnout
