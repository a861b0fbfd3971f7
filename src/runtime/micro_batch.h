#pragma once

#include "data/token_batch.h"
#include "model/spec.h"
#include "nn/pass.h"

namespace turnout {

/// Puts a batch where kernels read it, in one transfer. It takes as much of the arena for any
/// documents and targets as for the most that its tokens can have.
MicroBatch upload_batch(Context& context, Arena& arena, const TokenBatch& batch,
                        const ModelSpec& spec);

}  // namespace turnout
