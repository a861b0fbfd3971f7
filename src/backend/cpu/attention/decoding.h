#pragma once

#include "ops/attention.h"

namespace turnout::cpu {

/// `attention_forward` for one query token. As in FlashDecoding, the keys are split among tasks,
/// whose softmaxes are then merged. A task reads its keys and values once, for all the heads that
/// share them.
void attend_one_token(Context& context, const Attention& attention);

}  // namespace turnout::cpu
