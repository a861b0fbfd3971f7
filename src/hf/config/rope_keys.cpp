#include "hf/config/rope_keys.h"
#include <algorithm>
#include <cmath>
#include <numbers>
#include "model/limits.h"

namespace turnout {
namespace {

constexpr const char* kOriginalLength = "original_max_position_embeddings";

// Frequency interpolation. Pairs that rotate often within the original context keep their
// frequency, and slow ones have it divided by `factor`. With k = kept(pair), clamped to [0, 1]:
//   scale = k + (1 - k) / factor
template <class Kept>
void scale_frequencies(RopeSpec& rope, double factor, const Kept& kept) {
  for (std::size_t pair = 0; pair < rope.frequency_scales.size(); ++pair) {
    const double share = std::clamp(kept(static_cast<double>(pair)), 0.0, 1.0);
    rope.frequency_scales[pair] = share + (1 - share) / factor;
  }
}

// The full rotations that the fastest pair makes within the original context.
double most_rotations(ConfigReader& keys) {
  const Index length = keys.count(kOriginalLength, 1, kMostPositions);
  keys.set(kOriginalLength, length);
  return static_cast<double>(length) / (2 * std::numbers::pi);
}

// k rises linearly with a pair's rotations, from low_freq_factor to high_freq_factor.
void read_llama3(ConfigReader& keys, RopeSpec& rope) {
  const double low = keys.number("low_freq_factor"), high = keys.number("high_freq_factor");
  keys.check(high > low, "high_freq_factor", "it must be above low_freq_factor");
  const double most = most_rotations(keys);
  const auto pairs = static_cast<double>(rope.frequency_scales.size());
  scale_frequencies(rope, keys.number("factor"), [&](double pair) {
    return (most / std::pow(rope.theta, pair / pairs) - low) / (high - low);
  });
}

// Peng et al., YaRN. k falls linearly from the pair that makes beta_fast rotations to the one that
// makes beta_slow. DeepSeek's two mscale keys each give a factor 1 + 0.1 · mscale · ln(factor).
void read_yarn(ConfigReader& keys, RopeKeys& read) {
  RopeSpec& rope = read.rope;
  const double factor = keys.number("factor"), most = most_rotations(keys);
  const auto dim = static_cast<double>(rope.dim());
  keys.check(rope.theta > 1, "rope_theta", "under YaRN it must be above 1");
  const auto pair_with_rotations = [&](const char* key) {
    return dim / 2 * std::log(most / keys.number(key)) / std::log(rope.theta);
  };
  double first = pair_with_rotations("beta_fast"), last = pair_with_rotations("beta_slow");
  if (keys.flag("truncate")) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dim - 1);
  scale_frequencies(rope, factor, [&](double pair) {
    return 1 - (pair - first) / (last == first ? 0.001 : last - first);
  });

  const auto gain = [&](double mscale) {
    return 1 + 0.1 * mscale * std::log(std::max(factor, 1.0));
  };
  const double rotated = keys.number("mscale", true), all = keys.number("mscale_all_dim", true);
  keys.set_default("attention_factor",
                   rotated > 0 && all > 0 ? gain(rotated) / gain(all) : gain(1));
  rope.amplitude = keys.number("attention_factor");
  read.mla_score_scale = gain(all) * gain(all);
}

constexpr const char* kShareKey = "partial_rotary_factor";

// The pairs at the start of a head that `partial_rotary_factor` covers.
Index read_rotated_pairs(ConfigReader& keys, Index head_dim) {
  const double share = keys.number(kShareKey);
  const auto rotated = static_cast<Index>(std::min(share, 2.0) * static_cast<double>(head_dim));
  keys.check(share <= 1 && rotated >= 2 && rotated % 2 == 0, kShareKey,
             "it must cover an even number of a head's elements");
  return rotated / 2;
}

RopeKeys read_plain_rope(ConfigReader& keys, Index head_dim, bool may_be_partial) {
  if (!may_be_partial) keys.require_value(kShareKey, 1);
  const Index pairs = may_be_partial ? read_rotated_pairs(keys, head_dim) : head_dim / 2;
  return {{keys.number("rope_theta"), std::vector<double>(pairs, 1)}};
}

RopeKeys read_scaled_rope(ConfigReader& keys, Index head_dim, bool may_be_partial) {
  // For text, M-RoPE's three positions are equal.
  keys.ignore({"mrope_section", "mrope_interleaved"});
  const Json old_name = keys.take("type"), new_name = keys.take("rope_type");
  const Json type = new_name.is_null() ? old_name : new_name;
  keys.check(old_name.is_null() || old_name == type, "type", "it must equal rope_type");
  RopeKeys read = read_plain_rope(keys, head_dim, may_be_partial || type == "proportional");
  if (type == "proportional") {
    // The pairs and their frequencies are those of the whole head. Pairs past the rotated part
    // get frequency 0.
    read.rope.frequency_scales.resize(head_dim / 2, 0);
  } else if (type == "linear") {
    scale_frequencies(read.rope, keys.number("factor"), [](double) { return 0.0; });
  } else if (type == "llama3") {
    read_llama3(keys, read.rope);
  } else if (type == "yarn") {
    read_yarn(keys, read);
  } else {
    keys.check(type.is_null() || type == "default", new_name.is_null() ? "type" : "rope_type",
               "only default, linear, llama3, yarn and proportional are implemented");
  }
  keys.refuse_leftovers();
  return read;
}

Json rope_defaults(Index max_positions) {
  return {{kOriginalLength, max_positions},
          {kShareKey, 1},
          {"beta_fast", 32},
          {"beta_slow", 1},
          {"truncate", true},
          {"mscale", 0},
          {"mscale_all_dim", 0}};
}

}  // namespace

// transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
RopeKeys read_rope(ConfigReader& keys, Index head_dim, Index max_positions, RopeUse use) {
  if (use.kind == RopeUse::Kind::none) {
    keys.ignore({"rope_theta", kShareKey, "rope_parameters", "rope_scaling"});
    return {};
  }
  const bool may_be_partial = use.kind == RopeUse::Kind::partial;
  keys.set_default(kShareKey, use.default_share);
  Json defaults = rope_defaults(max_positions);
  defaults["rope_theta"] = keys.number("rope_theta");
  if (!may_be_partial) keys.require_value(kShareKey, 1);
  defaults[kShareKey] = keys.number(kShareKey);
  std::optional<RopeKeys> found;
  for (const char* name : {"rope_parameters", "rope_scaling"}) {
    std::optional<ConfigReader> nested = keys.nested(name, defaults);
    if (!nested) continue;
    const RopeKeys read = read_scaled_rope(*nested, head_dim, may_be_partial);
    keys.check(!found || found == read, name,
               "rope_parameters says otherwise, so keep one of them");
    found = read;
  }
  return found ? *found : read_plain_rope(keys, head_dim, may_be_partial);
}

RopeSpec read_layer_rope(ConfigReader& by_type, const char* type, Index head_dim,
                         Index max_positions) {
  std::optional<ConfigReader> keys = by_type.nested(type, rope_defaults(max_positions));
  by_type.check(keys.has_value(), type, "it must describe those layers' RoPE");
  return read_scaled_rope(keys.value(), head_dim, false).rope;
}

}  // namespace turnout
