#pragma once

#include "data/token_batch.h"
#include "nn/kv_cache.h"

namespace turnout {

/// The memory of a KV cache: for each sequence that can be generated at once, what the mixers keep.
class CacheSlots {
 public:
  /// `layers` is `Model::cached(size)`.
  CacheSlots(Arena& state, const std::vector<std::vector<CachedTensor>>& layers,
             const CacheSize& size, Index slots, DType precision);

  /// Describes the cache to a pass over `batch`. The result lasts until the next call.
  const KvCache& begin_pass(Context& context, Arena& arena, const TokenBatch& batch);

 private:
  std::vector<CacheSlot> slots_;
  KvCache current_;
};

}  // namespace turnout
