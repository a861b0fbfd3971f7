#pragma once

#include <algorithm>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "io/format_version.h"
#include "nn/moe/router_options.h"
#include "planner/device_setting.h"
#include "schedule/layout.h"
#include "schedule/model_graph.h"
#include "turnout/turnout.h"

namespace turnout {

/// A number whose default depends on the model or the data, until defaults.h replaces it.
constexpr int kUnset = -1;

struct OptimizerOptions {
  double lr = kUnset;
  std::string schedule = "wsd";
  Index warmup = kUnset;
  double final_lr_ratio = 0.02;
  double beta1 = kUnset, beta2 = 0.99, eps = 1e-8, weight_decay = 0.1, clip = 1;
};

/// What bears on reading a run's data, and is not a setting.
struct Circumstances {
  int rules = kLatestRules;
  bool is_resumed = false;  // Its tokens are then checked by their fingerprint.
  double deadline = std::numeric_limits<double>::infinity();  // Of `time_limit`, by `now()`.
};

/// Every setting, typed. settings_table.cpp names and describes them.
struct Options {
  std::string model = "tiny", from, out;
  std::vector<std::string> data, val_data, columns;
  std::vector<double> data_weights;
  std::string chat_template, chat_date;
  Index steps = kUnset;
  double epochs = kUnset;
  Index seq_len = kUnset, max_len = kUnset, batch = kUnset, microbatch = kUnset;
  Index seed = 0;
  bool shuffle = true;
  double val_fraction = kUnset;
  Index eval_every = kUnset, save_every = 0, keep_checkpoints = 2;
  double time_limit = 0, max_loss_rise = 2;
  DeviceSetting device;
  Index threads = 0, memory_limit = kUnset;
  DType precision = DType::bf16;
  std::optional<StoredType> save_dtype;
  OptimizerOptions optimizer;
  double aux_weight = kUnset, z_weight = 0, bias_rate = 0;
  RouterSettings router;
  Remat remat;
  Index mtp_depth = 0;
  double mtp_weight = 0.1;
  Index lora_rank = 0;
  double lora_alpha = kUnset;
  std::vector<std::string> lora_targets, freeze;
  bool lora_new_tokens = true;

  Mesh mesh{{1, kUnset, 1, 1}};
  std::map<std::string, Spec> sharding;
  std::string sharding_fill = "replicate", dispatcher = "all_to_all", pipeline_schedule = "1f1b";
  Index pipeline_chunks = 1;
  std::vector<Index> pipeline_layers;
  std::optional<bool> overlap, delay_wgrad;
  double comm_timeout = kDefaultTimeout;
  std::string trace;

  Circumstances circumstances;

  /// Once the defaults are filled in.
  Index longest_sequence() const { return std::max(seq_len, max_len); }
  /// Which of `model` and `from` a run starts from, and its value.
  std::string start_setting() const { return from.empty() ? "model" : "from"; }
  const std::string& start() const { return from.empty() ? model : from; }
};

/// The value of `trace` that stands for trace.json in `out`.
constexpr const char* kTraceInOut = "true";

/// What a resume does when a setting differs from the run's.
enum class OnResume : std::uint8_t {
  refuse,
  log,
  log_afresh,       // Its default is not kept from the start either.
  ignore,           // It belongs to the process, not to the run.
  compare_content,  // A path may move; what it holds may not change.
};

/// A setting's name and text form, bound to a member of one Options.
struct Setting {
  struct Section {
    std::string_view title;
    bool implies_training = false;  // Given one of its settings, eval looks for that run.
  };

  std::string name;
  OnResume on_resume;
  Codec codec;
  std::string_view help;
  std::string_view usual{};  // The default in words, where a new Options does not show it.
  Section section{};

  /// As text, unless it is not set.
  std::optional<std::string> value() const;
};

std::vector<Setting> settings_of(Options& options);

/// Whether it is a true-or-false setting.
bool is_flag(const std::string& name);
/// Whether it takes several values.
bool is_list(const std::string& name);
/// Whether only a training command would give it.
bool implies_training(const std::string& name);

/// Refuses unknown names and bad values. `origin` goes before the messages.
Options parse_options(const Settings& settings, const std::string& origin = "");

/// The run file's settings, if one is named, with `given` in place of those that it repeats.
Settings settings_over_file(const std::filesystem::path& run_file, Settings given);

/// Each entry of [sharding] is a setting of its own, whose name is this and then its pattern.
constexpr std::string_view kShardingPrefix = "sharding.";

/// The name with dashes as underscores, except in a pattern.
std::string canonical_name(std::string name);

}  // namespace turnout
