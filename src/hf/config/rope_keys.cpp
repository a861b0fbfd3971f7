#include "hf/config/rope_keys.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace turnout {
namespace {

constexpr const char* kOriginalLength = "original_max_position_embeddings";

// Pairs that turn often within the original context keep their frequency, those that turn rarely
// are slowed by the factor, and the rest are in between. `kept` gives that share for a pair.
template <class Kept>
void slow_down(Rope& rope, double factor, const Kept& kept) {
  for (std::size_t pair = 0; pair < rope.slowing.size(); ++pair) {
    const double share = std::clamp(kept(static_cast<double>(pair)), 0.0, 1.0);
    rope.slowing[pair] = share + (1 - share) / factor;
  }
}

// How often the first pair turns within the original context.
double most_turns(ConfigReader& keys) {
  const Index length = keys.count(kOriginalLength, 1, kMostPositions);
  keys.pin(kOriginalLength, length);
  return static_cast<double>(length) / (2 * std::numbers::pi);
}

void read_llama3(ConfigReader& keys, Rope& rope) {
  const double low = keys.number("low_freq_factor"), high = keys.number("high_freq_factor");
  keys.check(high > low, "high_freq_factor", "it must be above low_freq_factor");
  const double most = most_turns(keys), pairs = static_cast<double>(rope.slowing.size());
  slow_down(rope, keys.number("factor"), [&](double pair) {
    return (most / std::pow(rope.theta, pair / pairs) - low) / (high - low);
  });
}

// Peng et al., YaRN, with DeepSeek's two amplitudes.
void read_yarn(ConfigReader& keys, Rope& rope) {
  const double factor = keys.number("factor"), most = most_turns(keys);
  const auto width = static_cast<double>(rope.width());
  keys.check(rope.theta > 1, "rope_theta", "under YaRN it must be above 1");
  const auto pair_turning = [&](const char* key) {
    return width / 2 * std::log(most / keys.number(key)) / std::log(rope.theta);
  };
  double first = pair_turning("beta_fast"), last = pair_turning("beta_slow");
  if (keys.flag("truncate")) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, width - 1);
  slow_down(rope, factor, [&](double pair) {
    return 1 - (pair - first) / (last == first ? 0.001 : last - first);
  });

  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double turning = keys.number("mscale", true), all = keys.number("mscale_all_dim", true);
  keys.set_default("attention_factor",
                   turning > 0 && all > 0 ? gain(turning) / gain(all) : gain(1));
  rope.amplitude = keys.number("attention_factor");
  rope.latent_score_scale = gain(all) * gain(all);
}

void read_scaling(ConfigReader& keys, Rope& rope) {
  rope.theta = keys.number("rope_theta");
  keys.only("partial_rotary_factor", 1);
  const Json old_name = keys.take("type"), new_name = keys.take("rope_type");
  const Json type = new_name.is_null() ? old_name : new_name;
  keys.check(old_name.is_null() || old_name == type, "type", "it must equal rope_type");
  if (type == "linear") {
    slow_down(rope, keys.number("factor"), [](double) { return 0.0; });
  } else if (type == "llama3") {
    read_llama3(keys, rope);
  } else if (type == "yarn") {
    read_yarn(keys, rope);
  } else {
    keys.check(type.is_null() || type == "default", new_name.is_null() ? "type" : "rope_type",
               "only default, linear, llama3 and yarn are implemented");
  }
  keys.refuse_leftovers();
}

}  // namespace

// transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
Rope Rope::read(ConfigReader& keys, Index width, Index max_positions) {
  const Rope plain{keys.number("rope_theta"), std::vector<double>(width / 2, 1)};
  keys.only("partial_rotary_factor", 1);
  const Json defaults = {{"rope_theta", plain.theta}, {kOriginalLength, max_positions},
                         {"beta_fast", 32},           {"beta_slow", 1},
                         {"truncate", true},          {"mscale", 0},
                         {"mscale_all_dim", 0}};
  std::optional<Rope> found;
  for (const char* name : {"rope_parameters", "rope_scaling"}) {
    std::optional<ConfigReader> nested = keys.nested(name, defaults);
    if (!nested) continue;
    Rope rope = plain;
    read_scaling(*nested, rope);
    keys.check(!found || found == rope, name,
               "rope_parameters says otherwise, so keep one of them");
    found = rope;
  }
  return found.value_or(plain);
}

// In f32, as when transformers' models were trained.
std::vector<float> Rope::frequencies() const {
  std::vector<float> all;
  for (const double factor : slowing) {
    const float exponent = static_cast<float>(all.size()) / static_cast<float>(slowing.size());
    all.push_back(static_cast<float>(factor * (1 / std::pow(static_cast<float>(theta), exponent))));
  }
  return all;
}

}  // namespace turnout
