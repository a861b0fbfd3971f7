#include "train/options.h"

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

}  // namespace

std::vector<Setting> settings_of(Options& o) {
  using namespace codec;
  using enum OnResume;
  constexpr Index kMostSequences = Index{1} << 24;
  OptimizerOptions& adam = o.optimizer;
  std::vector<Setting> table{
      {"model", compare_content, path(o.model),
       "A Hugging Face folder, a config.json (random start), or the preset tiny or small"},
      {"data", compare_content, paths(o.data), "Text or llm.c shards: files, folders or globs"},
      {"val_data", compare_content, paths(o.val_data), "Data to validate on"},
      {"out", ignore, path(o.out), "The run's folder; the same command again resumes it"},
      {"from", compare_content, path(o.from), "Start from another run's checkpoint"},
      {"steps", log, whole(o.steps, 1), "Optimiser steps in the whole run"},
      {"epochs", log, real(o.epochs, 1e-9, 1e6), "Passes over the data, in place of steps"},
      {"seq_len", refuse, whole(o.seq_len, 1, kMostSequences), "Tokens in a sequence"},
      {"batch", refuse, whole(o.batch, 1, kMostSequences), "Sequences in a step"},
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
  return table;
}

bool is_flag(const std::string& name) {
  Options unused;
  const std::vector<Setting> table = settings_of(unused);
  const auto setting = std::ranges::find(table, name, &Setting::name);
  return setting != table.end() && setting->codec.read("") == "true or false";
}

std::string canonical_name(std::string name) {
  std::ranges::replace(name, '-', '_');
  return name;
}

Options parse_options(const Settings& settings, const std::string& origin) {
  Options options;
  const std::vector<Setting> table = settings_of(options);
  std::set<std::string> seen;
  for (const auto& [given_name, value] : settings) {
    const std::string name = canonical_name(given_name);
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
