#include "nn/moe/router_settings.h"
#include <algorithm>
#include "core/error.h"
#include "io/text.h"

namespace turnout {
namespace {

// Makes the rows of the table for one RouterSettings.
class RouterRows {
 public:
  template <class Value>
  using Member = std::optional<Value> RouterSettings::*;
  using Text = std::string_view;

  explicit RouterRows(RouterSettings& target) : target_(target) {}

  template <class Enum>
  RouterSetting choice(const char* name, Member<Enum> member,
                       const std::vector<std::pair<std::string, Enum>>& choices, Text help,
                       Text default_text) const {
    return row(name, member, codec::one_of<Enum>(target_.*member, choices), help, default_text);
  }
  RouterSetting integer(const char* name, Member<Index> member, Index lowest, Text help,
                        Text default_text) const {
    return row(name, member, codec::integer(target_.*member, lowest, 1 << 24), help, default_text);
  }
  RouterSetting positive(const char* name, Member<double> member, double limit, Text help,
                         Text default_text) const {
    return row(name, member, codec::positive(target_.*member, limit), help, default_text);
  }
  RouterSetting factor(const char* name, Member<double> member, Text help,
                       Text default_text) const {
    return row(name, member, codec::real_or_infinite(target_.*member), help, default_text);
  }
  RouterSetting flag(const char* name, Member<bool> member, Text help, Text default_text) const {
    return row(name, member, codec::flag(target_.*member), help, default_text);
  }

 private:
  template <class Value>
  RouterSetting row(const char* name, Member<Value> member, Codec codec, Text help,
                    Text default_text) const {
    const auto take_from = [&target = target_, member](const RouterSettings& other) {
      if (other.*member) target.*member = other.*member;
    };
    return {name, std::move(codec), help, default_text, take_from};
  }

  RouterSettings& target_;
};

}  // namespace

std::vector<RouterSetting> router_table(RouterSettings& target) {
  using S = RouterSettings;
  using Preset = RoutingOptions::Preset;
  using Score = RoutingOptions::Score;
  using Drop = RoutingOptions::DropPolicy;
  using Loss = RoutingOptions::BalanceLoss;
  using Noise = RoutingOptions::Noise;
  using Force = RoutingOptions::Force;
  const RouterRows rows(target);
  return {
      rows.choice<Preset>("preset", &S::preset,
                          {{"none", Preset::none},
                           {"deepspeed", Preset::deepspeed},
                           {"tutel", Preset::tutel},
                           {"megatron", Preset::megatron}},
                          "`deepspeed`, `tutel` or `megatron`: that system's defaults", "none"),
      rows.choice<Score>("score", &S::score,
                         {{"softmax", Score::softmax}, {"sigmoid", Score::sigmoid}},
                         "`softmax` or `sigmoid`", "softmax"),
      rows.flag("normalize", &S::normalize, "Normalise a token's top-k weights to sum to 1",
                "the model's own"),
      rows.flag("normalize_after_drop", &S::normalize_after_drop,
                "Normalise over the routes that are not dropped", "false"),
      rows.positive("scale", &S::scale, 1e30, "Scaling factor of the routing weights", "1"),
      rows.integer("groups", &S::groups, 1, "Expert groups, for group-limited routing", "1"),
      rows.integer("top_groups", &S::top_groups, 1,
                   "Groups that a token may use; required with `router.groups`", ""),
      rows.integer("group_best", &S::group_best, 1,
                   "Top experts whose scores sum to a group's score", "2"),
      rows.factor("capacity_factor", &S::capacity_factor,
                  "Drop routes past this multiple of a balanced load", "inf"),
      rows.factor("eval_capacity_factor", &S::eval_capacity_factor,
                  "The capacity factor in evaluation; `inf` is dropless",
                  "`router.capacity_factor`"),
      rows.integer("min_capacity", &S::min_capacity, 0, "Lower bound on an expert's capacity", "0"),
      rows.choice<Drop>("drop_policy", &S::drop_policy,
                        {{"choice", Drop::choice},
                         {"position", Drop::position},
                         {"probs", Drop::probs},
                         {"priority", Drop::priority},
                         {"random", Drop::random}},
                        "`choice`, `position`, `probs`, `priority` or `random`", "choice"),
      rows.choice<Loss>("balance_loss", &S::balance_loss,
                        {{"all_choices", Loss::all_choices},
                         {"first_choice", Loss::first_choice},
                         {"sequence", Loss::sequence},
                         {"batch", Loss::batch}},
                        "The auxiliary loss: `all_choices`, `first_choice`, `sequence` or `batch`",
                        "all_choices"),
      rows.choice<Noise>("noise", &S::noise,
                         {{"none", Noise::none},
                          {"gumbel_first", Noise::gumbel_first},
                          {"gumbel_second", Noise::gumbel_second},
                          {"gaussian", Noise::gaussian}},
                         "`gumbel_first`, `gumbel_second` or `gaussian`", "none"),
      rows.positive("noise_scale", &S::noise_scale, 1e30,
                    "Gaussian noise has deviation `noise_scale` / experts", "1"),
      rows.positive("jitter", &S::jitter, 1, "Multiply the router's input by 1 plus or minus this",
                    ""),
      rows.choice<Force>(
          "force", &S::force,
          {{"none", Force::none}, {"balance", Force::balance}, {"collapse", Force::collapse}},
          "`balance` or `collapse`: ignore the scores, to size or test a run", "none"),
      rows.integer("shared_width", &S::shared_width, 0, "Width of a shared expert", "0"),
      rows.flag("residual", &S::residual,
                "Residual MoE: mix in the shared expert by a learned softmax", "false"),
  };
}

void RouterSettings::parse(const std::string& name, const std::string& value,
                           const std::string& prefix) {
  const std::vector<RouterSetting> table = router_table(*this);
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

std::map<std::string, std::string> RouterSettings::to_text() const {
  RouterSettings copy = *this;
  std::map<std::string, std::string> texts;
  for (const RouterSetting& setting : router_table(copy)) {
    if (const std::string text = setting.codec.show(); !text.empty()) texts[setting.name] = text;
  }
  return texts;
}

void RouterSettings::override_with(const RouterSettings& other) {
  if (other.capacity_factor) eval_capacity_factor.reset();
  if (other.groups) top_groups = group_best = std::nullopt;
  for (const RouterSetting& setting : router_table(*this)) setting.take_from(other);
}

RouterSettings RouterSettings::for_inference() const {
  RouterSettings kept = *this;
  kept.balance_loss.reset();
  kept.noise.reset();
  kept.noise_scale = kept.jitter = std::nullopt;
  return kept;
}

}  // namespace turnout
