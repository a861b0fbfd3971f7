#pragma once

// turnout's C++ interface. Bad input throws turnout::InputError; other failures throw other
// std::exceptions. Structs may gain members, so initialise them by name.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "turnout/error.h"
#include "turnout/log.h"

namespace turnout {

TURNOUT_API std::string_view version();

/// Names and values as on the command line, such as {"optimizer.lr", "3e-4"}. Those that take a
/// list, such as `data`, may repeat.
using Settings = std::multimap<std::string, std::string>;

/// Reads a TOML run file.
TURNOUT_API Settings read_settings(const std::filesystem::path& run_file);

struct StepReport {
  std::int64_t step = 0;   // From 1.
  std::int64_t steps = 0;  // In the whole run.
  double loss = 0;
  double aux_loss = 0;
  double grad_norm = 0;
  double lr = 0;
  double tokens_per_s = 0;
  double seconds_left = 0;  // An estimate.
  std::optional<double> val_loss{};
  /// Every number in the step's line of metrics.jsonl, by its key.
  std::map<std::string, double> metrics{};
  /// Every list in that line. `expert_load` is [MoE layers, experts], one layer after another.
  std::map<std::string, std::vector<double>> metric_lists{};
  std::string metrics_json{};  // The line itself.
};

/// All are optional, and are called on the thread that called `train`. Under a launcher such as
/// mpirun, only rank 0 reports steps and messages, and a stop on any rank stops all.
struct TrainCallbacks {
  std::function<void(const StepReport&)> on_step{};
  /// Notices and warnings, a line at a time.
  std::function<void(std::string_view)> on_message{};
  /// Asked after each step, and during validation. On true the run saves and stops.
  std::function<bool()> should_stop{};
  /// Asked often before the first step, while files are tokenised, hashed and loaded. On true,
  /// `train` returns unfinished, with step 0 and no model.
  std::function<bool()> should_cancel{};
  /// The same lines as `on_message`, each with its level, and with no "warning: " in front.
  std::function<void(LogLevel, std::string_view)> on_log{};
};

struct TrainResult {
  bool finished = false;  // False if it stopped early; the same call again resumes it.
  std::int64_t step = 0;
  std::filesystem::path model{};  // With LoRA, the adapter.
};

TURNOUT_API TrainResult train(const Settings& settings, const TrainCallbacks& callbacks = {});

struct Evaluation {
  double loss = 0;  // Mean cross-entropy, in nats a token; for preference pairs, DPO's loss.
  std::int64_t tokens = 0;
  std::filesystem::path model{};
  /// For preference pairs: reward_margin, reward_accuracy and the like. Otherwise empty.
  std::map<std::string, double> preference_metrics{};
};

/// Scores `model` on the validation data, or else on `data`. Given a training call's settings, it
/// scores what that call left, on what it held out. `on_message` is told of records that are left
/// out or cut.
TURNOUT_API Evaluation evaluate(const Settings& settings,
                                const std::function<void(std::string_view)>& on_message = {});

/// This, or NaN, takes an option from the model's generation_config.json, if that has it.
constexpr std::int64_t kModelsOwn = -1;

struct GenerateOptions {
  std::filesystem::path model{};           // A Hugging Face folder or id, or a run's folder.
  std::string prompt{};                    // A newline if there is no other.
  std::vector<std::int64_t> prompt_ids{};  // In place of `prompt`.
  std::int64_t tokens = kModelsOwn;        // The most to make. Else 256.
  /// 0 always takes the likeliest token, as does a model with `do_sample: false`. Else 0.8.
  double temperature = std::numeric_limits<double>::quiet_NaN();
  std::int64_t top_k = kModelsOwn;  // 0 samples from all tokens. Else 40.
  std::uint64_t seed = 0;
  std::string precision = "bf16";
  int threads = 0;    // 0 uses every core.
  bool chat = false;  // The prompt is a user's message, for the model's chat template.
  /// After a `prompt`, sees the new text as it is made.
  std::function<void(std::string_view)> on_text{};
  std::string device = "auto";  // Or cpu, cuda or cuda:N.
  /// Notices and warnings, a line at a time.
  std::function<void(std::string_view)> on_message{};
  /// With `chat`, switches the template's reasoning on or off, as `enable_thinking` does.
  std::optional<bool> thinking{};
  std::string quantize{};  // none, 8bit or 4bit. By default none, or for a run's result the run's.
  std::string experts_device = "auto";                                   // Or cpu, or same.
  double top_p = std::numeric_limits<double>::quiet_NaN();               // Else 1.
  double min_p = std::numeric_limits<double>::quiet_NaN();               // Else 0.
  double repetition_penalty = std::numeric_limits<double>::quiet_NaN();  // Else 1.
  std::string system{};     // A system message, for chats that have none. It implies `chat`.
  std::int64_t batch = 16;  // The most replies that are generated at once.
};

/// Returns the new tokens. It ends early after an end-of-text token, or at the model's last
/// position. `on_token` sees each token as it is made.
TURNOUT_API std::vector<std::int64_t> generate(
    const GenerateOptions& options, const std::function<void(std::int64_t)>& on_token = {});

/// Give one of the first three.
struct Prompts {
  std::filesystem::path file{};        // Records as `train` reads them, or lines of text.
  std::vector<std::string> records{};  // The JSON of such records, or of strings.
  std::vector<std::vector<std::int64_t>> ids{};
  std::vector<std::string> columns{};  // As the setting of that name.
};

struct Reply {
  std::string text{};               // Without the token that ended it. Empty after prompts of ids.
  std::vector<std::int64_t> ids{};  // With that token.
  bool has_ended = false;           // False if it was cut off.
  std::optional<std::string> reference{};  // The record's own last reply, which was left out.
};

/// Answers the prompts in batches, and gives `on_reply` the replies in order. A reply does not
/// depend on the other prompts, but repeats of one prompt get different samples. `options` has no
/// prompt of its own.
TURNOUT_API void generate_replies(const GenerateOptions& options, const Prompts& prompts,
                                  const std::function<void(const Reply&)>& on_reply);

}  // namespace turnout
