#pragma once

#include <map>
#include <optional>
#include "comm/communicator.h"
#include "data/config.h"
#include "hf/presets.h"
#include "nn/moe/router_settings.h"
#include "optim/learning_rate.h"
#include "optim/optimizer.h"
#include "planner/config.h"
#include "turnout/turnout.h"

namespace turnout {

enum class Quantize : std::uint8_t { none, to_8bit, to_4bit };

/// Every setting as it was given, parsed. One whose default depends on something else is optional
/// here, and `resolve` decides it. table.cpp names and describes them all.
struct GivenSettings {
  std::string model = "tiny", from, out;
  DataPaths data;
  std::string chat_template, chat_date;
  std::string tokenizer;
  PresetShape shape;

  std::optional<Index> steps;
  std::optional<double> epochs;
  std::optional<Index> seq_len, max_len, batch, microbatch;
  Index seed = 0;
  bool shuffle = true;

  std::optional<double> val_fraction;
  std::optional<Index> eval_every;
  Index save_every = 0, keep_checkpoints = 2;
  double time_limit = 0, max_loss_rise = 2;
  Index patience = 0;
  std::vector<std::string> report_to;

  HardwareConfig hardware;
  DType precision = DType::bf16;
  std::optional<Quantize> quantize;
  std::optional<StoredType> save_dtype;

  struct {
    std::optional<double> lr, beta1;
    std::optional<Index> warmup;
    LrSchedule::Shape schedule = LrSchedule().shape;
    double final_lr_ratio = LrSchedule().final_ratio;
    double beta2 = AdamWConfig().beta2, eps = AdamWConfig().eps;
    double weight_decay = AdamWConfig().weight_decay, clip = AdamWConfig().clip;
    MomentType state = MomentType::f32;
  } optimizer;

  std::optional<double> aux_weight;
  double z_weight = 0, bias_rate = 0;
  RouterSettings router;
  RematConfig remat;
  Index mtp_depth = 0;
  double mtp_weight = 0.1;

  struct {
    Index rank = 0;
    std::optional<double> alpha;
    std::vector<std::string> targets;
    bool new_tokens = true;
    double dropout = 0;
  } lora;
  std::vector<std::string> freeze;
  std::optional<double> dpo_beta;

  ParallelConfig parallel;
  double comm_timeout = kDefaultTimeout;
  std::string trace;

  /// Which of `model` and `from` a run starts from, and its value.
  std::string start_setting() const { return from.empty() ? "model" : "from"; }
  const std::string& start() const { return from.empty() ? model : from; }
  /// The name of a `shape` setting that is set. Empty if none is.
  std::string shape_setting() const;
};

/// Refuses unknown names and bad values. `origin` goes before the messages.
GivenSettings parse_settings(const Settings& settings, const std::string& origin = "");
/// As text, by name, those that are set and that belong in a run's record.
std::map<std::string, std::string> recorded_values(GivenSettings given);
/// The run file's settings, if one is named, with `given` in place of those that it repeats.
Settings settings_over_file(const std::filesystem::path& run_file, Settings given);

}  // namespace turnout
