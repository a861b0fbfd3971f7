#include "nn/moe/router_options.h"

#include <algorithm>
#include <cfloat>
#include <charconv>

#include "core/error.h"
#include "io/text.h"

namespace turnout {
namespace {

using Preset = RoutingOptions::Preset;

// In the order of RoutingOptions' enumerations, so the first is the default.
const std::vector<std::string>& choices_of(std::string_view name) {
  static const std::map<std::string_view, std::vector<std::string>> all{
      {"preset", {"none", "deepspeed", "tutel", "megatron"}},
      {"score", {"softmax", "sigmoid"}},
      {"drop_policy", {"choice", "position", "probs", "priority", "random"}},
      {"balance_loss", {"all_choices", "first_choice", "sequence", "batch"}},
      {"noise", {"none", "gumbel_first", "gumbel_second", "gaussian"}},
      {"force", {"none", "balance", "collapse"}}};
  return all.at(name);
}

// A preset is a row of defaults.
RoutingOptions preset_row(Preset preset, Index top_k) {
  using enum RoutingOptions::DropPolicy;
  using enum RoutingOptions::BalanceLoss;
  RoutingOptions row{.top_k = top_k, .preset = preset, .normalize = top_k > 1};
  if (preset == Preset::deepspeed) {
    row.min_capacity = 4;
    row.drop_policy = top_k <= 2 ? choice : probs;
    row.normalize_after_drop = true;
    row.least_divisor = FLT_EPSILON;
    row.balance_loss = top_k <= 2 ? first_choice : all_choices;
  } else if (preset == Preset::tutel) {
    row.least_divisor = FLT_EPSILON;
    row.balance_loss = first_choice;
  } else if (preset == Preset::megatron) {
    row.drop_policy = probs;
    row.balances_plain_top_k = true;
  }
  return row;
}

// Typed access to settings that their codecs have already checked.
struct GivenSettings {
  const RouterSettings& settings;
  const std::string& prefix;

  bool has(const char* name) const { return settings.contains(name); }

  template <class Value>
  void read(const char* name, Value& target) const {
    if (!has(name)) return;
    const std::string& text = settings.at(name);
    if constexpr (std::is_enum_v<Value>) {
      const std::vector<std::string>& choices = choices_of(name);
      target = static_cast<Value>(std::ranges::find(choices, text) - choices.begin());
    } else if constexpr (std::is_same_v<Value, bool>) {
      target = text == "true";
    } else {
      expect(std::from_chars(text.data(), text.data() + text.size(), target).ec == std::errc());
    }
  }

  void check(bool holds, const char* name, std::string_view rule) const {
    if (holds) return;
    refuse("{}{} is {}; {}", prefix, name, has(name) ? settings.at(name) : "not set", rule);
  }
};

void resolve_groups(const GivenSettings& given, Index experts, RoutingOptions& gate) {
  given.read("groups", gate.groups);
  given.check(experts % gate.groups == 0, "groups",
              fmt::format("it must divide the {} experts", experts));
  given.check(given.has("top_groups") || gate.groups == 1, "top_groups",
              "say how many of the groups a token may use");
  given.read("top_groups", gate.top_groups);
  given.check(gate.top_groups <= gate.groups, "top_groups",
              fmt::format("it cannot exceed groups, which is {}", gate.groups));
  const Index size = experts / gate.groups;
  given.check(
      gate.top_groups * size >= gate.top_k, "top_groups",
      fmt::format("so many groups of {} cannot hold a token's {} experts", size, gate.top_k));
  const bool is_megatron = gate.preset == Preset::megatron;
  gate.group_best = std::clamp<Index>(is_megatron ? gate.top_k / gate.top_groups : 2, 1, size);
  given.check(!given.has("group_best") || given.has("groups"), "group_best", "it needs groups");
  given.read("group_best", gate.group_best);
  given.check(gate.group_best <= size, "group_best", fmt::format("a group has {} experts", size));
  gate.groups_score_logits =
      is_megatron && gate.normalize && gate.score == RoutingOptions::Score::softmax;
}

// Tutel's negative factor is a cap on the largest load, which drops what the positive one does.
void resolve_capacity(const GivenSettings& given, const char* name, RoutingOptions& gate) {
  given.read(name, gate.capacity_factor);
  const double factor = gate.capacity_factor;
  if (factor > 0) return;
  const bool is_tutel = gate.preset == Preset::tutel;
  given.check(is_tutel || (gate.preset == Preset::megatron && factor < 0), name,
              "it must be positive, or inf to drop nothing; 0 and less are for the tutel preset");
  gate.capacity_factor = is_tutel && factor < 0 ? -factor : INFINITY;
}

void resolve_noise(const GivenSettings& given, const RouterSite& site, RoutingOptions& gate) {
  using enum RoutingOptions::Noise;
  given.read("noise", gate.noise);
  given.read("noise_scale", gate.noise_scale);
  given.check(!given.has("noise_scale") || gate.noise == gaussian, "noise_scale",
              "it applies only to gaussian noise");
  given.check(gate.noise != gumbel_second || gate.top_k >= 2, "noise",
              "with a top_k of 1 there is no second expert");
  given.check(!site.has_bias || (gate.noise != gumbel_first && gate.noise != gumbel_second),
              "noise", "sampling would ignore the balancing bias, so use one or the other");
}

// A codec that keeps the value as text.
template <class Value, class Make>
Codec kept_in(RouterSettings& target, const std::string& name, const Make& make) {
  Value unused{};
  return {[&target, name, make](const std::string& text) {
            Value value{};
            const Codec codec = make(value);
            std::string expected = codec.read(text);
            if (expected.empty()) target[name] = codec.show();
            return expected;
          },
          [&target, name] { return target.contains(name) ? target.at(name) : ""; }, false,
          make(unused).is_flag};
}

}  // namespace

std::vector<RouterSetting> router_settings_of(RouterSettings& target) {
  using Words = std::string_view;
  const auto choice = [&](const std::string& name, Words help) {
    const auto make = [name](std::string& value) { return codec::choice(value, choices_of(name)); };
    return RouterSetting{name, kept_in<std::string>(target, name, make), help, choices_of(name)[0]};
  };
  const auto whole = [&](const std::string& name, Index lowest, Words help, Words usual) {
    const auto make = [lowest](Index& value) { return codec::integer(value, lowest, 1 << 24); };
    return RouterSetting{name, kept_in<Index>(target, name, make), help, usual};
  };
  const auto positive = [&](const std::string& name, double limit, Words help, Words usual) {
    const auto make = [limit](double& value) { return codec::real(value, 1e-30, limit); };
    return RouterSetting{name, kept_in<double>(target, name, make), help, usual};
  };
  const auto factor = [&](const std::string& name, Words help, Words usual) {
    return RouterSetting{name, kept_in<double>(target, name, codec::real_or_infinite), help, usual};
  };
  const auto flag = [&](const std::string& name, Words help, Words usual) {
    return RouterSetting{name, kept_in<bool>(target, name, codec::flag), help, usual};
  };
  const auto for_training = [](RouterSetting setting) {
    setting.is_for_training = true;
    return setting;
  };
  return {
      choice("preset", "`deepspeed`, `tutel` or `megatron`: that system's defaults"),
      choice("score", "`softmax` or `sigmoid`"),
      flag("normalize", "Whether a token's weights sum to 1", "the model's own"),
      flag("normalize_after_drop", "Whether that is over the routes that survive", "false"),
      positive("scale", 1e30, "Multiplies the weights last", "1"),
      whole("groups", 1, "Split the experts into so many groups", "1"),
      whole("top_groups", 1, "How many groups a token may use; give it with `router.groups`", ""),
      whole("group_best", 1, "A group scores the sum of so many of its best", "2"),
      factor("capacity_factor", "Drop routes past this multiple of an even load", "inf"),
      factor("eval_capacity_factor", "The same when not training; `inf` drops none",
             "`router.capacity_factor`"),
      whole("min_capacity", 0, "The least that a capacity may be", "0"),
      choice("drop_policy", "`choice`, `position`, `probs`, `priority` or `random`"),
      for_training(choice("balance_loss", "`all_choices`, `first_choice`, `sequence` or `batch`")),
      for_training(choice("noise", "`gumbel_first`, `gumbel_second` or `gaussian`")),
      for_training(
          positive("noise_scale", 1e30, "Gaussian noise's deviation, times the experts", "1")),
      for_training(
          positive("jitter", 1, "Multiply the router's input by 1 plus or minus this", "")),
      choice("force", "`balance` or `collapse`: ignore the scores, to size or test a run"),
      whole("shared_width", 0, "The width of an expert that every token also uses", "0"),
      flag("residual", "Weigh that expert against the others by a learned softmax", "false"),
  };
}

void add_router_setting(RouterSettings& settings, const std::string& name, const std::string& value,
                        const std::string& prefix) {
  const std::vector<RouterSetting> table = router_settings_of(settings);
  const auto setting = std::ranges::find(table, name, &RouterSetting::name);
  if (setting == table.end()) {
    std::vector<std::string_view> names(table.size());
    std::ranges::transform(table, names.begin(), &RouterSetting::name);
    const auto near = nearest_word(name, names);
    refuse("{}{} is not an option of the router{}", prefix, name,
           near ? fmt::format("; did you mean {}?", *near) : "");
  }
  setting->codec.read_or_refuse(prefix + name, value);
}

RouterOptions RouterOptions::resolve(const RouterSettings& settings, const RouterSite& site,
                                     const std::string& prefix) {
  require(site.top_k >= 1 && site.top_k <= site.experts,
          "top_k is {}; it must be from 1 to the {} experts", site.top_k, site.experts);
  const GivenSettings given{settings, prefix};
  Preset preset = Preset::none;
  given.read("preset", preset);
  RoutingOptions gate = preset_row(preset, site.top_k);
  if (preset == Preset::none) gate.normalize = site.normalize.value_or(gate.normalize);
  given.read("normalize", gate.normalize);
  if (preset == Preset::tutel && site.top_k == 1) gate.normalize = false;
  given.read("normalize_after_drop", gate.normalize_after_drop);
  given.read("score", gate.score);
  given.read("scale", gate.scale);
  given.read("min_capacity", gate.min_capacity);
  given.read("drop_policy", gate.drop_policy);
  given.read("balance_loss", gate.balance_loss);
  given.read("force", gate.force);
  resolve_groups(given, site.experts, gate);
  resolve_capacity(given, "capacity_factor", gate);

  RouterOptions options{.training = gate, .evaluation = gate, .has_bias = site.has_bias};
  resolve_noise(given, site, options.training);
  resolve_capacity(given, "eval_capacity_factor", options.evaluation);
  given.read("jitter", options.jitter);
  given.read("shared_width", options.shared_width);
  given.read("residual", options.residual);
  given.check(!options.residual || options.shared_width > 0, "shared_width",
              "a residual layer needs the width of its shared expert");
  return options;
}

}  // namespace turnout
