#pragma once

#include "data/token_batch.h"
#include "hf/config/hf_config.h"
#include "nn/pass.h"

namespace turnout {

/// Puts a batch where kernels read it, in one transfer. It takes as much of the arena for any
/// documents and targets as for the most that its tokens can have.
MicroBatch upload_batch(Context& context, Arena& arena, const TokenBatch& batch,
                        const ModelConfig& config);

}  // namespace turnout
