#pragma once

#include <vector>

#include "ops/attention.h"

// What mixers keep of earlier tokens while generating. Each sequence has a slot of the cache.

namespace turnout {

struct CacheSize {
  Index positions;  // The most that a sequence reaches.
  Index chunk;      // The most tokens that one pass adds to it.
};

/// A tensor that a mixer keeps. It has the pass's precision unless it says f32.
struct CachedTensor {
  Shape shape;
  bool is_f32 = false;
  bool is_shared = false;  // It follows from the weights alone, so all slots have the same one.
};

/// One slot's tensors, by layer, each as its mixer's `cached` describes.
using CacheSlot = std::vector<std::vector<Tensor>>;

/// A document of a pass, which continues the sequence in a slot.
struct CachedSequence {
  const CacheSlot* slot;
  Index cached;         // The tokens before it. With 0, the slot's contents are stale.
  Index first, tokens;  // Its rows in the pass.
  Documents alone;      // Describes those rows as one document.

  const Tensor& tensor(Index layer, Index number) const { return (*slot)[layer][number]; }
  /// Its part of a tensor with a row for each token of the pass.
  Tensor rows_of(const Tensor& all) const { return all ? all.slice(0, first, tokens) : all; }
};

/// The cache as one pass sees it.
struct KvCache {
  CacheSize size;
  Index slots;
  bool is_new;  // In this pass, the mixers fill their shared tensors.
  std::vector<CachedSequence> sequences;
  Tensor last_tokens;  // i64 [sequences]: the last row of each.
};

}  // namespace turnout
