#pragma once

#include <cmath>
#include <cstdint>

#include "core/integers.h"

namespace turnout {

/// The options that describe any router. nn/moe/router_options.h makes and checks them, and
/// docs/routing.md gives their meanings.
struct RoutingOptions {
  enum class Score : std::uint8_t { softmax, sigmoid };
  enum class DropPolicy : std::uint8_t { choice, position, probs, priority, random };
  enum class BalanceLoss : std::uint8_t { all_choices, first_choice, sequence, batch };
  enum class Noise : std::uint8_t { none, gumbel_first, gumbel_second, gaussian };
  enum class Force : std::uint8_t { none, balance, collapse };
  /// The kernels need the preset only because each system rounds a capacity in its own way.
  enum class Preset : std::uint8_t { none, deepspeed, tutel, megatron };

  Index top_k = 1;
  Score score = Score::softmax;
  Force force = Force::none;
  Noise noise = Noise::none;
  float noise_scale = 1;

  Index groups = 1, top_groups = 1, group_best = 1;
  bool groups_score_logits = false;

  double capacity_factor = INFINITY;
  Index min_capacity = 0;
  Preset preset = Preset::none;
  DropPolicy drop_policy = DropPolicy::choice;

  bool normalize = false, normalize_after_drop = false;
  float least_divisor = 1e-20F;  // A smaller sum of scores is raised to this.
  float divisor_epsilon = 0;     // LFM2 adds this to its sum of sigmoids.
  float scale = 1;
  BalanceLoss balance_loss = BalanceLoss::all_choices;
  bool balances_plain_top_k =
      false;  // If set, the balance loss counts the top_k scores, ignoring the bias and the groups.
};

}  // namespace turnout
