#pragma once

#include "hf/config/hf_config.h"

namespace turnout {

/// The floating-point operations of an action for one token, in sequences of `seq_len`. Only
/// products count, and not adapters'. `saved_share` is the part of the experts' pre-activations
/// that was kept.
double operations_of(const Action& action, const ModelConfig& config, Index seq_len,
                     double saved_share = 1);

}  // namespace turnout
