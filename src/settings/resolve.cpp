#include "settings/resolve.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace turnout {
namespace {

template <class Number>
void unless_given(Number& option, std::type_identity_t<Number> value) {
  if (option == kUnset) option = value;
}

double two_digits(double value) { return std::stod(fmt::format("{:.1e}", value)); }

}  // namespace

void default_out(Options& options) {
  require(!options.data.empty(), "data is not set; name what to train on, as in --data some.txt");
  if (!options.out.empty()) return;
  const std::string& pattern = options.data.front();
  Path name = Path(pattern.substr(0, pattern.find_first_of("*?["))).lexically_normal();
  if (!name.has_filename()) name = name.parent_path();
  const bool is_usable = !name.stem().empty() && !name.stem().string().starts_with('.');
  options.out = Path("runs") / (is_usable ? name.stem() : "run");
}

void default_seq_len(Options& options, const ModelConfig& config) {
  unless_given(options.max_len, options.seq_len);
  unless_given(options.seq_len, std::min<Index>(config.max_positions, 1024));
}

void default_max_len(Options& options, Index longest) {
  unless_given(options.max_len, std::max(options.seq_len, longest));
}

// Enough to show a trend: a fiftieth, but from 4 to 32 sequences, and never above a tenth.
void default_held_out(Options& options, Index sequences) {
  const bool holds_out = options.lora_rank > 0 && sequences >= 4;
  const double all = static_cast<double>(std::max<Index>(sequences, 1));
  unless_given(options.val_fraction,
               holds_out ? two_digits(std::min(std::clamp(all / 50, 4.0, 32.0) / all, 0.1)) : 0);
}

// A packed sequence holds many chats, so a small set would be over in a few steps.
void default_batch(Options& options, Index chat_sequences) {
  constexpr Index kEnoughSteps = 32;
  Index batch = 8;
  while (batch > 1 && chat_sequences > 0 && chat_sequences < batch * kEnoughSteps) batch /= 2;
  unless_given(options.batch, batch);
}

void default_sizes(Options& options, const ModelConfig& config) {
  default_seq_len(options, config);
  default_max_len(options, 0);
  default_batch(options, 0);
  // With frozen weights, activations are most of what can be saved.
  const Index tokens_in_a_pass = options.lora_rank > 0 ? 1024 : 4096;
  unless_given(options.microbatch,
               largest_divisor(options.batch, tokens_in_a_pass / options.longest_sequence()));
}

void default_training(Options& options, const ModelConfig& config, bool is_trained,
                      Index training_sequences, Index validation_sequences) {
  const auto steps_for = [&](double epochs) {
    const double sequences = std::round(epochs * static_cast<double>(training_sequences));
    return ceil_div(static_cast<Index>(std::clamp(sequences, 1.0, 0x1p40)), options.batch);
  };
  if (options.epochs != kUnset) options.steps = steps_for(options.epochs);
  unless_given(options.steps, is_trained ? steps_for(1) : 3000);
  // Under LoRA validating costs half as much as training; this keeps it to a tenth of the time.
  const Index rarely =
      options.lora_rank > 0 ? ceil_div(5 * validation_sequences, options.batch) : 1;
  unless_given(options.eval_every, std::max(ceil_div(options.steps, 10), rarely));
  unless_given(options.optimizer.warmup, std::min<Index>(options.steps / 20, 2000));

  // Wider models need lower rates: 3e-3 at 128 and 3.75e-4 at 2,048, rounded to two digits.
  const double from_random = 3e-3 * std::pow(128 / static_cast<double>(config.hidden), 0.75);
  unless_given(options.optimizer.lr, options.lora_rank > 0 ? 2e-4
                                     : is_trained ? 2e-5
                                                  : two_digits(std::min(from_random, 1e-2)));

  // So small a model, on so small a batch, learns faster with less momentum.
  unless_given(options.optimizer.beta1, !is_trained && options.model == "tiny" ? 0.8 : 0.9);

  // transformers pools all layers into one loss, which is top_k at perfect balance.
  const auto sparse_layers = std::max<Index>(std::ranges::count(config.is_sparse, true), 1);
  // A published config often has no coefficient, but without one a random router soon starves most
  // experts.
  const bool needs_balancing =
      !is_trained && config.aux_loss_coefficient == 0 && options.bias_rate == 0;
  const double coefficient = needs_balancing ? 0.01 : config.aux_loss_coefficient;
  unless_given(options.aux_weight, coefficient * static_cast<double>(config.top_k) /
                                       static_cast<double>(sparse_layers));
}

}  // namespace turnout
