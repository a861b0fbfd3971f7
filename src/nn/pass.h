#pragma once

#include <vector>

#include "nn/moe/router.h"
#include "nn/moe/token_dispatcher.h"
#include "nn/parameters.h"
#include "ops/attention.h"
#include "ops/vocabulary.h"

namespace turnout {

/// What one depth of multi-token prediction reads and predicts. All are i64 [tokens].
struct MtpInputs {
  Tensor tokens;
  Targets targets;
  Tensor mask;  // 0 where the document has ended.
};

/// Tokens from one or more documents, end to end. All are i64 [tokens].
struct MicroBatch {
  Tensor tokens;
  Targets targets;
  Tensor positions;  // Within the document.
  Documents documents;
  std::vector<MtpInputs> mtp{};  // From depth 1.
  /// Each token's place among the embedding's trained rows, or else their count. Absent if there
  /// are none.
  Tensor trained_rows{};

  Index size() const { return tokens.size(0); }
};

/// The gradient of the step's objective with respect to each kind of loss.
struct LossWeights {
  std::vector<float> token{};  // By depth.
  float balance = 0, z = 0;
};

/// The keys and values of one document's earlier tokens, for generating.
struct KeyValueCache {
  std::vector<Tensor> keys, values;  // For each layer, [capacity, kv_heads, width].
  Index length = 0;
};

/// What all the routers of a pass share.
struct PassRouting {
  RoutingRng draws;
  Index sequence_length;
  Tensor previous_counts;  // i64 [blocks, experts], of the step before.
};

/// What every node of one micro-batch's trip through the model works with.
struct Pass {
  Context& context;
  Parameters& parameters;
  Purpose purpose;
  DType precision;
  const MicroBatch& batch;
  const LossWeights& loss_weights;
  const KeyValueCache* cache;
  Tensor rotary_table;
  PassRouting routing;
  Remat remat;
  const ExpertGroup& expert_group;
  Exchange& outgoing;  // Messages for the executor to start when the action ends.

  Arena& saved;      // From a node's forward action to its backward ones.
  Arena& transient;  // From one action to the next few.
  Arena& pinned;     // For what the host reads during the pass.
  /// The residual residual, f32 [tokens, hidden]. Each node adds to it in place. On the way back it
  /// holds the residual's gradient.
  Tensor residual{};

  /// Whether what is put in `saved` outlasts the block.
  bool saves() const { return &saved != &transient; }
  /// The same pass on another residual, saving into the transient arena.
  Pass without_saving(const Tensor& other_stream) const {
    return {context,   parameters,   purpose, precision,   batch,        loss_weights,
            cache,     rotary_table, routing, remat,       expert_group, outgoing,
            transient, transient,    pinned,  other_stream};
  }

  /// [tokens, columns], in the pass's precision.
  Tensor rows(Arena& arena, std::string_view name, Index columns) const {
    return arena.allocate(name, precision, {batch.size(), columns});
  }
};

}  // namespace turnout
