#pragma once

#include <span>
#include <vector>

#include "core/integers.h"

namespace turnout {

/// Sequences end to end, on the host. MicroBatch describes the members.
struct TokenBatch {
  struct Shifted {
    std::vector<Index> tokens, targets, mask;
    Index target_count = 0;
  };

  std::vector<Index> tokens, targets, positions;
  std::vector<Index> token_indices;  // Only the sampler's batches have them.
  std::vector<Index> document_offsets{0};
  Index longest_document = 0;
  Index target_count = 0;
  Index room = 0;            // The tokens that it could have held, if it is not full.
  std::vector<Shifted> mtp;  // mtp[0] is for depth 1.
  // When generating: each document's slot in the KV cache, and whether the documents are tokens
  // that were just sampled, and not parts of prompts.
  std::vector<Index> cache_slots;
  bool is_decoding = false;

  /// Adds tokens that attend only to each other. Each predicts the next, and the last `follower`,
  /// which may be kNoTarget.
  void add_document(std::span<const Index> ids, Index follower, Index first_position = 0);
  /// Masks one token's target from the loss.
  void mask(Index token);
  /// Call it after the last document. MTP depth k reads the token k places on, and predicts what
  /// that one does; neither may be in another document.
  void add_mtp_inputs(Index depth);
};

}  // namespace turnout
