#pragma once

#include "hf/source.h"

// Parts of a model that its makers never trained, and that adapters alone could not make up for.

namespace turnout {

/// Whether the experts of the first MoE layer are still copies of one MLP, as upcycling leaves
/// them. The router is then random.
bool has_untrained_router(const ModelSource& source);

/// Of the tokenizer's added tokens, those whose row of that matrix was never trained. A row that
/// got no gradient of its own has decayed to nothing, or has moved in step with the others that got
/// none: reserved tokens, and the rows that pad the matrix.
std::vector<Index> untrained_tokens(const ModelSource& source, const std::string& matrix);

}  // namespace turnout
