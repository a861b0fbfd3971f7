#include "train/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <set>

#include "core/error.h"
#include "io/codecs.h"
#include "io/text.h"

namespace turnout {
namespace {

[[noreturn]] void refuse_unknown(const std::string& name, const std::vector<Setting>& table,
                                 const std::string& origin) {
  std::vector<std::string_view> names(table.size());
  std::ranges::transform(table, names.begin(), &Setting::name);
  const auto near = nearest_word(name == "learning_rate" ? "lr" : name, names);
  refuse("{}unknown setting '{}'; {}", origin, name,
         near ? fmt::format("did you mean '{}'?", *near) : "'turnout train --help' lists them");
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

std::vector<Setting> layout_settings_of(Options& o) {
  using namespace codec;
  using enum OnResume;
  const auto size = [&](Axis axis) { return whole(o.mesh.size(axis), 1, 1 << 20); };
  return {
      {"mesh.stage", log_afresh, size(Axis::stage), "Stages of the pipeline"},
      {"mesh.data", log_afresh, size(Axis::data),
       "Copies of the model; by default, the ranks left"},
      {"mesh.fsdp", log_afresh, size(Axis::fsdp), "Ranks that split each matrix"},
      {"mesh.expert", log_afresh, size(Axis::expert), "Ranks that share out the experts"},
      {"sharding", log_afresh, sharding_table(o.sharding),
       "sharding.PATTERN: the axes that split each dimension of those parameters"},
      {"sharding_fill", log_afresh, choice(o.sharding_fill, {"replicate", "default"}),
       "What [sharding] leaves out: replicate, or default"},
      {"dispatcher", log_afresh, choice(o.dispatcher, {"all_to_all", "all_gather"}),
       "How tokens reach experts: all_to_all or all_gather"},
      {"pipeline.schedule", log_afresh, choice(o.pipeline_schedule, {"1f1b", "zero_bubble"}),
       "1f1b or zero_bubble"},
      {"pipeline.chunks", log_afresh, whole(o.pipeline_chunks, 1, 4096),
       "Parts of the model on each stage; above 1 they interleave"},
      {"pipeline.layers", log_afresh, wholes(o.pipeline_layers),
       "Layers in each part, as in 3,3,2; by default, balanced by cost"},
      {"overlap", ignore, flag_or_auto(o.overlap),
       "Hide each pass's exchanges behind another pass"},
      {"delay_wgrad", ignore, flag_or_auto(o.delay_wgrad),
       "Hide transfers behind weight gradients"},
      {"comm.timeout", ignore, duration(o.comm_timeout), "Give up on other ranks after this long"},
      {"trace", ignore, flag_or_path(o.trace, ".json", kTraceInOut),
       "Write a timeline of the last steps to out/trace.json, or to this file"},
  };
}

void add_sharding(Options& options, const std::string& name, const std::string& value,
                  const std::string& origin) {
  const bool is_new =
      options.sharding
          .emplace(name.substr(kShardingPrefix.size()), parse_spec(value, origin + name))
          .second;
  require(is_new, "{}{} is given more than one value; keep one", origin, name);
}

bool codec_has(const std::string& name, bool Codec::* trait) {
  Options unused;
  const std::vector<Setting> table = settings_of(unused);
  const auto setting = std::ranges::find(table, name, &Setting::name);
  return setting != table.end() && setting->codec.*trait;
}

}  // namespace

std::optional<std::string> Setting::value() const {
  const std::string text = codec.show();
  return text.empty() || text == std::to_string(kUnset) ? std::nullopt : std::optional(text);
}

std::vector<Setting> settings_of(Options& o) {
  using namespace codec;
  using enum OnResume;
  constexpr Index kMostSequences = Index{1} << 24;
  OptimizerOptions& adam = o.optimizer;
  std::vector<Setting> table{
      {"model", compare_content, path(o.model),
       "A Hugging Face folder or id, a config.json (random start), or the preset tiny or small"},
      {"data", compare_content, paths(o.data), "Text, chats or tokens: files, folders or globs"},
      {"data_weights", refuse, positives(o.data_weights),
       "Blend the entries of data in these proportions"},
      {"columns", log, words(o.columns),
       "Which fields to read, as in prompt=question,completion=answer"},
      {"chat_template", log, path(o.chat_template), "A Jinja file, in place of the model's own"},
      {"chat_date", refuse, date(o.chat_date),
       "The date that a chat template sees; by default, the run's first day"},
      {"val_data", compare_content, paths(o.val_data), "Data to validate on"},
      {"out", ignore, path(o.out), "The run's folder; the same command again resumes it"},
      {"from", compare_content, path(o.from), "Start from another run's checkpoint"},
      {"steps", log, whole(o.steps, 1), "Optimiser steps in the whole run"},
      {"epochs", log, real(o.epochs, 1e-9, 1e6), "Passes over the data, in place of steps"},
      {"seq_len", refuse, whole(o.seq_len, 1, kMostSequences), "Tokens in a sequence"},
      {"batch", refuse, whole(o.batch, 1, kMostSequences),
       "Sequences in a step; by default 8, or fewer for few chats"},
      {"microbatch", log, whole(o.microbatch, 1, kMostSequences), "Sequences in a pass"},
      {"seed", refuse, whole(o.seed, 0, std::numeric_limits<Index>::max()),
       "Decides the random start and the order of the data"},
      {"shuffle", refuse, flag(o.shuffle), "Take sequences in a new random order each epoch"},
      {"val_fraction", refuse, real(o.val_fraction, 0, 1), "Validate on this last part of data"},
      {"eval_every", log, whole(o.eval_every, 0), "Steps between validations; 0: only at the end"},
      {"save_every", log, whole(o.save_every, 0), "Steps between checkpoints; 0: ten minutes"},
      {"keep_checkpoints", log, whole(o.keep_checkpoints, 1), "How many of the latest to keep"},
      {"time_limit", ignore, duration(o.time_limit), "Save and stop within this time, as in 45m"},
      {"threads", ignore, whole(o.threads, 0, 1024), "0: every usable core"},
      {"memory_limit", ignore, size(o.memory_limit), "Refuse a run that needs more, as in 8GiB"},
      {"precision", refuse, float_type(o.precision), "bf16 or f32 operands; sums are always f32"},
      {"save_dtype", log, float_type(o.save_dtype), "bf16 or f32, for the model that is left"},
      {"optimizer.lr", log, real(adam.lr, 0), "AdamW's peak learning rate"},
      {"optimizer.schedule", log, choice(adam.schedule, {"constant", "cosine", "wsd"}),
       "constant, cosine, or wsd (constant, then a linear decay)"},
      {"optimizer.warmup", log, whole(adam.warmup, 0), "Steps over which the rate rises"},
      {"optimizer.final_lr_ratio", log, real(adam.final_lr_ratio, 0, 1),
       "The part of the peak rate that a decay ends at"},
      {"optimizer.beta1", log, real(adam.beta1, 0, 1), "Decay of the gradient's mean"},
      {"optimizer.beta2", log, real(adam.beta2, 0, 1), "Decay of its mean square"},
      {"optimizer.eps", log, positive(adam.eps), "Added to the root of the mean square"},
      {"optimizer.weight_decay", log, real(adam.weight_decay, 0), "For tensors of 2 or more axes"},
      {"optimizer.clip", log, real(adam.clip, 0), "Largest gradient norm; 0: no clipping"},
      {"router.aux_weight", refuse, real(o.aux_weight, 0), "Multiplies the balance loss"},
      {"router.z_weight", refuse, real(o.z_weight, 0), "Multiplies the z-loss"},
      {"router.bias_rate", refuse, real(o.bias_rate, 0, 1),
       "Step of the balancing bias; 0: it stays"},
  };
  for (const RouterSetting& setting : router_settings_of(o.router)) {
    table.push_back({"router." + setting.name, refuse, setting.codec, setting.help});
  }
  table.push_back({"remat.save_factor", ignore, real(o.remat.save_factor, 0),
                   "Keep pre-activations for this multiple of the routes; recompute the rest"});
  table.push_back({"remat.layers", ignore, flag(o.remat.layers), "Recompute whole blocks"});
  table.push_back({"mtp.depth", refuse, whole(o.mtp_depth, 0, 64), "Further tokens to predict"});
  table.push_back({"mtp.weight", refuse, real(o.mtp_weight, 0), "Multiplies their mean loss"});
  table.push_back({"lora.rank", refuse, whole(o.lora_rank, 0, 4096),
                   "Train only adapters of this rank; 0: none"});
  table.push_back({"lora.alpha", refuse, real(o.lora_alpha, 1e-9, 1e9),
                   "Adapters are scaled by alpha / rank; by default, twice the rank"});
  table.push_back({"lora.targets", refuse, words(o.lora_targets),
                   "What gets adapters, as in q_proj,experts; by default, attention and all MLPs"});
  table.push_back(
      {"freeze", refuse, words(o.freeze), "What is not trained, as in router,embed_tokens"});
  std::ranges::move(layout_settings_of(o), std::back_inserter(table));
  return table;
}

bool is_flag(const std::string& name) { return codec_has(name, &Codec::is_flag); }
bool is_list(const std::string& name) { return codec_has(name, &Codec::repeats); }

std::string canonical_name(std::string name) {
  if (!name.starts_with(kShardingPrefix)) std::ranges::replace(name, '-', '_');
  return name;
}

Options parse_options(const Settings& settings, const std::string& origin) {
  Options options;
  const std::vector<Setting> table = settings_of(options);
  std::set<std::string> seen;
  for (const auto& [given_name, value] : settings) {
    const std::string name = canonical_name(given_name);
    if (name.starts_with(kShardingPrefix)) {
      add_sharding(options, name, value, origin);
      continue;
    }
    const auto setting = std::ranges::find(table, name, &Setting::name);
    if (setting == table.end()) refuse_unknown(name, table, origin);
    require(seen.insert(name).second || setting->codec.repeats,
            "{}{} is given more than one value; keep one", origin, name);
    const std::string expected = setting->codec.read(value);
    require(expected.empty(), "{}{} is '{:.80}'; it must be {}", origin, name, value, expected);
  }
  const auto exclusive = [&](const char* first, const char* second) {
    require(!seen.contains(first) || !seen.contains(second), "{}{} and {} are both set; keep one",
            origin, first, second);
  };
  exclusive("steps", "epochs");
  exclusive("model", "from");
  if (options.val_fraction > 0) exclusive("val_data", "val_fraction");
  return options;
}

}  // namespace turnout
