// docs/migrating.md has the same table, which a test checks.

#include "settings/foreign_names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "settings/table.h"

namespace turnout {
namespace {

constexpr std::string_view kAlways = "always on", kAbsent = "none";

struct ForeignNames {
  std::string_view names;   // Separated by spaces. A final * stands for any ending.
  std::string_view ours;    // A setting, kAlways or kAbsent.
  std::string_view note{};  // As in the manual, with settings in backticks.

  bool has(std::string_view name) const {
    for (std::string_view rest = names; !rest.empty();) {
      const std::string_view each = rest.substr(0, rest.find(' '));
      if (each.ends_with('*') ? name.starts_with(each.substr(0, each.size() - 1)) : name == each)
        return true;
      rest.remove_prefix(std::min(each.size() + 1, rest.size()));
    }
    return false;
  }
};

// The first row that has a name answers it.
constexpr ForeignNames kForeignNames[] = {
    // Model and data
    {"model_name_or_path base_model base_model_name_or_path model_name", "model"},
    {"model_revision revision revision_of_model", "model", "Write it as owner/name@revision"},
    {"lora_model_dir", "model", "An adapter's folder is trained further"},
    {"output_dir", "out", "The result is in a folder within it"},
    {"resume_from_checkpoint auto_resume_from_checkpoints overwrite_output_dir", "out",
     "The same command resumes the run there, and nothing is overwritten. `from` starts a new "
     "run from a checkpoint"},
    {"dataset_name dataset datasets train_dataset train_file data_files pretraining_dataset "
     "dataset_config dataset_train_split",
     "data", "It takes local files, folders or globs, and no hub id. Splits go by their names"},
    {"eval_dataset test_datasets validation_file dataset_test_split", "val_data",
     "It takes local files, folders or globs"},
    {"val_set_size test_size", "val_fraction", "It is a fraction, never a count"},
    {"dataset_text_field", "columns", "Write it as `columns=text=FIELD`"},
    {"chat_template_path chat_template_jinja", "chat_template", "It names a Jinja file"},
    {"max_length max_seq_length max_prompt_length max_completion_length", "max_len",
     "It truncates chats. Documents are split every `seq_len` tokens"},
    {"sequence_len block_size", "seq_len", "It also truncates chats, unless `max_len` is set"},
    {"shuffle_dataset shuffle_merged_datasets train_sampling_strategy", "shuffle",
     "It is true by default"},
    {"data_seed", "seed"},
    {"packing packing_strategy eval_packing sample_packing eval_sample_packing padding_free",
     kAlways, "Samples are packed in order, and never attend to each other"},
    {"assistant_only_loss completion_only_loss", kAlways, "Only replies are trained on"},
    {"train_on_inputs", kAbsent,
     "Only replies are trained on. To train on all of a sample, give it as a text document"},
    {"pad_to_sequence_len pad_to_multiple_of pad_token group_by_length length_column_name", kAbsent,
     "Nothing is padded"},
    {"truncation_mode", kAbsent, "`max_len` keeps a chat's start"},
    {"tokenizer_config tokenizer_name", "tokenizer",
     "It is only for a random start. A pretrained model keeps its own"},
    {"eos_token special_tokens tokenizer_type model_type", kAbsent,
     "The model's own files decide it"},
    {"dataloader_* dataset_num_proc dataset_kwargs dataset_prepared_path dataset_streaming "
     "remove_unused_columns",
     kAbsent, "Data is tokenised once, and cached"},

    // Batches and the optimiser
    {"num_train_epochs num_epochs", "epochs"},
    {"max_steps", "steps", "Leave it out in place of -1"},
    {"per_device_train_batch_size micro_batch_size per_device_eval_batch_size eval_batch_size "
     "auto_find_batch_size",
     "microbatch", "It counts packed sequences, and does not change the global `batch`"},
    {"gradient_accumulation_steps batch_size", "batch",
     "It is the global batch in packed sequences: `microbatch` x accumulation steps x "
     "data-parallel ranks"},
    {"learning_rate", "optimizer.lr"},
    {"lr_scheduler_type lr_scheduler", "optimizer.schedule",
     "There is no linear schedule, but `optimizer.schedule=wsd` ends in one"},
    {"lr_scheduler_kwargs cosine_min_lr_ratio", "optimizer.final_lr_ratio"},
    {"warmup_steps warmup_ratio", "optimizer.warmup", "It is a number of steps, never a fraction"},
    {"weight_decay", "optimizer.weight_decay"},
    {"adam_beta1", "optimizer.beta1"},
    {"adam_beta2", "optimizer.beta2"},
    {"adam_epsilon", "optimizer.eps"},
    {"max_grad_norm", "optimizer.clip"},
    {"optim optim_* optimizer", "optimizer.state",
     "AdamW is the only optimiser, and `optimizer.state=8bit` is its 8-bit form"},
    {"router_aux_loss_coef", "router.aux_weight", "Multiply yours by top-k / MoE layers"},
    {"average_tokens_across_devices", kAlways, "The loss is a mean over the global batch"},

    // Adapters and preferences
    {"lora_r lora_rank r", "lora.rank"},
    {"use_peft peft_config adapter", "lora.rank",
     "A rank above 0 turns LoRA on. For QLoRA, add `quantize=4bit`"},
    {"lora_alpha", "lora.alpha"},
    {"use_rslora peft_use_rslora", "lora.alpha", "Multiply alpha by the square root of the rank"},
    {"lora_dropout", "lora.dropout"},
    {"lora_target_modules lora_target_parameters target_modules target_parameters", "lora.targets",
     "It takes parts of names, for modules and stacked experts alike"},
    {"lora_target_linear", "lora.targets",
     "Leave it out to adapt all but the router, the embeddings and the LM head"},
    {"layers_to_transform layers_pattern peft_layers_to_transform", "lora.targets",
     "Write it as `lora.targets=layers.[0-3]`"},
    {"lora_modules_to_save modules_to_save trainable_token_indices", "lora.new_tokens",
     "It trains only the rows of new tokens. An adapter cannot hold a whole module"},
    {"exclude_modules", "freeze", "A frozen module gets no adapter"},
    {"unfrozen_parameters", "freeze", "It names what is not trained"},
    {"rank_pattern alpha_pattern", kAbsent,
     "A new adapter has one `lora.rank`, but one from PEFT keeps its own"},
    {"beta rl_beta dpo_beta", "dpo.beta"},
    {"rl loss_type loss_weights", kAbsent,
     "Records with a chosen and a rejected reply are trained by sigmoid DPO, and others by "
     "cross-entropy"},
    {"disable_dropout", kAbsent, "There is no dropout unless `lora.dropout` is set"},
    {"ref_model ref_model_* sync_ref_model precompute_ref_*", kAbsent,
     "DPO's reference is fixed, and no second model is held"},
    {"use_dora peft_use_dora init_lora_weights loftq_config lora_bias bias loraplus_* task_type "
     "lora_task_type",
     kAbsent, "Adapters are plain LoRA, on a causal language model"},
    {"neftune_noise_alpha label_smoothing_factor label_smoothing ld_alpha f_divergence_type "
     "f_alpha_divergence_coef use_weighting discopop_tau",
     kAbsent},

    // Validating, saving and logging
    {"eval_steps eval_strategy evaluation_strategy evals_per_epoch eval_delay do_eval",
     "eval_every",
     "It is a number of steps. A run validates if it has `val_data` or `val_fraction`"},
    {"save_steps save_strategy saves_per_epoch", "save_every", "It is a number of steps"},
    {"save_total_limit", "keep_checkpoints"},
    {"early_stopping_patience", "patience", "It counts validations"},
    {"load_best_model_at_end metric_for_best_model greater_is_better", kAlways,
     "A run that validates keeps the result with the lowest loss in best/, beside the last one"},
    {"eval_on_start", kAlways, "A fine-tune with validation data validates before its first step"},
    {"logging_*", kAlways, "metrics.jsonl gets every step"},
    {"wandb_* use_wandb mlflow_* use_mlflow run_name project", "report_to",
     "It takes wandb or mlflow"},
    {"save_safetensors save_only_model enable_jit_checkpoint", kAlways,
     "The result is safetensors with no optimiser state, and a signal saves a checkpoint"},
    {"push_to_hub hub_*", kAbsent, "Upload the result's folder with Hugging Face's own tools"},
    {"do_train do_predict", kAbsent, "The command decides what is done"},
    {"config", kAbsent, "Give a TOML run file as a plain argument"},

    // Memory and machines
    {"gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing",
     "remat.layers"},
    {"load_in_4bit load_in_8bit quantization_config bnb_* use_bnb_nested_quant", "quantize",
     "`quantize=4bit` or `quantize=8bit` covers only the frozen routed experts, and is not "
     "bitsandbytes' format"},
    {"bf16 fp16 tf32 dtype torch_dtype bf16_full_eval fp16_full_eval", "precision",
     "It is bf16 by default, or f32. There is no fp16"},
    {"use_cpu no_cuda device_map", "device", "Write it as `device=cpu` or `device=cuda`"},
    {"activation_offloading", kAbsent,
     "To save memory, set `remat.layers` or `experts_device=cpu`"},
    {"fsdp fsdp_* deepspeed", "mesh.fsdp",
     "It is the number of shards, as in ZeRO-3. ZeRO-1 is always on"},
    {"ddp_timeout", "comm.timeout"},
    {"ddp_* local_rank accelerator_config parallelism_config", kAbsent,
     "Start ranks with mpirun. The planner lays them out, or `mesh.data`, `mesh.fsdp`, "
     "`mesh.expert`, `mesh.stage` and `mesh.context` do"},
    {"attn_implementation flash_attention sdp_attention xformers_attention use_liger_kernel "
     "liger_* torch_compile*",
     kAbsent, "The kernels are turnout's own, and already fused"},
    {"full_determinism", kAlways, "Results repeat to the bit"},
    {"trust_remote_code", kAbsent, "A model's own code is never run"},
};

const ForeignNames* row_with(std::string_view name) {
  const auto* row =
      std::ranges::find_if(kForeignNames, [&](const ForeignNames& each) { return each.has(name); });
  return row == std::end(kForeignNames) ? nullptr : row;
}

bool is_group(std::string_view prefix) {
  GivenSettings unused;
  return std::ranges::any_of(settings_table(unused), [&](const Setting& setting) {
    return setting.name.starts_with(prefix);
  });
}

// A dotted name is a key in one of their tables (fsdp_config.offload), their name in a table of the
// user's own (training.max_steps), or their name in one of our groups (lora.r). In our group only
// its own settings answer, so that optimizer.beta is a typo and not DPO's beta.
const ForeignNames* row_for(std::string_view name) {
  const std::size_t dot = name.find('.');
  if (dot == name.npos) return row_with(name);
  const std::string_view group = name.substr(0, dot + 1);
  const ForeignNames* by_key = row_with(name.substr(name.rfind('.') + 1));
  if (is_group(group))
    return by_key != nullptr && by_key->ours.starts_with(group) ? by_key : nullptr;
  const ForeignNames* by_table = row_with(name.substr(0, dot));
  return by_table != nullptr ? by_table : by_key;
}

}  // namespace

std::optional<std::string> answer_foreign_name(std::string_view name) {
  const ForeignNames* row = row_for(name);
  if (row == nullptr) return std::nullopt;
  const std::string verdict = row->ours == kAlways ? "leave it out, since that is always on"
                              : row->ours == kAbsent
                                  ? "leave it out, since turnout has no such choice"
                                  : fmt::format("use '{}'", row->ours);
  std::string note(row->note);
  std::ranges::replace(note, '`', '\'');
  return note.empty() ? verdict : fmt::format("{}. {}", verdict, note);
}

std::string summarize_foreign_names(std::span<const std::string> names) {
  std::vector<std::string> renamed, always, absent, unknown;
  for (const std::string& name : names) {
    const ForeignNames* row = row_for(name);
    if (row == nullptr) {
      unknown.push_back(name);
    } else if (row->ours == kAlways || row->ours == kAbsent) {
      (row->ours == kAlways ? always : absent).push_back(name);
    } else {
      renamed.push_back(fmt::format("'{}' for {}", row->ours, name));
    }
  }
  std::string text;
  const auto add = [&](std::string_view title, std::span<const std::string> items) {
    constexpr std::size_t kMostListed = 40;
    if (items.empty()) return;
    text += fmt::format(" {}: {}{}.", title,
                        fmt::join(items.first(std::min(items.size(), kMostListed)), ", "),
                        items.size() > kMostListed ? " and more" : "");
  };
  add("Nearest settings", renamed);
  add("Always on", always);
  add("No such choice", absent);
  add("Unknown", unknown);
  return text;
}

}  // namespace turnout
