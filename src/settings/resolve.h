#pragma once

#include "hf/source.h"
#include "settings/given.h"

namespace turnout {

/// The weights of the terms of the training objective, beside its own loss.
struct LossConfig {
  double aux_weight = 0, z_weight = 0, mtp_weight = 0;
  std::optional<double> dpo_beta{};  // Set if the data is preference pairs.
};

struct TrainerConfig {
  Index steps = 0, eval_every = 0;
  double time_limit = 0, max_loss_rise = 0;
  double bias_rate = 0;
  std::string trace{};
  Index patience = 0;
};

struct CheckpointConfig {
  Index save_every = 0, keep = 0;
  StoredType result_type = StoredType::bf16;
};

/// Every setting with its default decided, in the pieces that each part of the engine takes.
struct ResolvedSettings {
  HfConfig model;  // With the router, the MTP layers, LoRA and freezing that the settings ask for.
  DataConfig data;
  PackingConfig packing;
  SamplerConfig sampler;
  PlannerConfig planner;
  AdamWConfig optimizer;
  LrSchedule lr;
  LossConfig loss;
  TrainerConfig trainer;
  CheckpointConfig checkpoints;
  std::map<std::string, std::string> values;  // All of it as text, for run.json.
};

/// What the settings depend on beyond the model and the data.
struct RunFacts {
  Purpose purpose = Purpose::train;
  bool began_trained = false;  // The run did not begin from random weights.
  bool is_resumed = false;
  int rules = kLatestDataVersion;
  std::optional<double> started_at{};  // When `time_limit` began to count, if it applies.
  std::string today{};
};

/// Decides every default, and refuses settings that do not go together or do not suit the model.
/// It is pure: it reads no file and no clock, and changes nothing. `train`, `eval`, `plan`,
/// `prepare` and `generate` all take their settings from it.
ResolvedSettings resolve(const GivenSettings& given, const ModelSource& model, const RunFacts& run,
                         const DataFacts& data = {});

/// `out`, or its default. It stands apart because a run's folder is opened before its model.
std::string run_folder_of(const GivenSettings& given);

}  // namespace turnout
