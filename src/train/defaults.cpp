#include "train/defaults.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace turnout {
namespace {

template <class Number>
void unless_given(Number& option, std::type_identity_t<Number> value) {
  if (option == kUnset) option = value;
}

}  // namespace

Index largest_divisor(Index number, Index at_most) {
  Index divisor = std::clamp<Index>(at_most, 1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

void default_out(Options& options) {
  require(!options.data.empty(), "data is not set; name what to train on, as in --data some.txt");
  if (!options.out.empty()) return;
  const std::string& pattern = options.data.front();
  Path name = Path(pattern.substr(0, pattern.find_first_of("*?["))).lexically_normal();
  if (!name.has_filename()) name = name.parent_path();
  const bool is_usable = !name.stem().empty() && !name.stem().string().starts_with('.');
  options.out = Path("runs") / (is_usable ? name.stem() : "run");
}

void default_sizes(Options& options, const ModelConfig& config) {
  constexpr Index kTokensInAPass = 4096;
  unless_given(options.seq_len, std::min<Index>(config.max_positions, 1024));
  unless_given(options.microbatch,
               largest_divisor(options.batch, kTokensInAPass / options.seq_len));
}

void default_training(Options& options, const ModelConfig& config, bool is_trained,
                      Index training_sequences) {
  const auto steps_for = [&](double epochs) {
    const double sequences = std::round(epochs * static_cast<double>(training_sequences));
    return ceil_div(static_cast<Index>(std::clamp(sequences, 1.0, 0x1p40)), options.batch);
  };
  if (options.epochs != kUnset) options.steps = steps_for(options.epochs);
  unless_given(options.steps, is_trained ? steps_for(1) : 3000);
  unless_given(options.eval_every, ceil_div(options.steps, 10));
  unless_given(options.optimizer.warmup, std::min<Index>(options.steps / 20, 2000));

  // Wider models need lower rates: 3e-3 at 128 and 3.75e-4 at 2,048, rounded to two digits.
  const double from_random = 3e-3 * std::pow(128 / static_cast<double>(config.hidden), 0.75);
  unless_given(options.optimizer.lr,
               is_trained ? 2e-5 : std::stod(fmt::format("{:.1e}", std::min(from_random, 1e-2))));

  // So small a model, on so small a batch, learns faster with less momentum.
  unless_given(options.optimizer.beta1, !is_trained && options.model == "tiny" ? 0.8 : 0.9);

  // transformers pools all layers into one loss, which is top_k at perfect balance.
  const auto sparse_layers = std::max<Index>(std::ranges::count(config.is_sparse, true), 1);
  unless_given(options.aux_weight, config.aux_loss_coefficient * static_cast<double>(config.top_k) /
                                       static_cast<double>(sparse_layers));
}

}  // namespace turnout
