#include "data/token_batch.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "ops/vocabulary.h"

namespace turnout {

void TokenBatch::add_document(std::span<const Index> ids, Index follower, Index first_position) {
  const Index length = std::ssize(ids);
  expect(length > 0);
  tokens.insert(tokens.end(), ids.begin(), ids.end());
  targets.insert(targets.end(), ids.begin() + 1, ids.end());
  targets.push_back(follower);
  for (Index i = 0; i < length; ++i) positions.push_back(first_position + i);
  document_offsets.push_back(std::ssize(tokens));
  longest_document = std::max(longest_document, length);
  target_count += follower == kNoTarget ? length - 1 : length;
}

void TokenBatch::mask(Index token) {
  if (std::exchange(targets[token], kNoTarget) != kNoTarget) --target_count;
}

void TokenBatch::add_mtp_inputs(Index depth) {
  for (Index shift = 1; shift <= depth; ++shift) {
    const std::vector<Index> zeros(tokens.size());
    Shifted& shifted =
        mtp.emplace_back(Shifted{zeros, std::vector(zeros.size(), kNoTarget), zeros});
    for (std::size_t document = 1; document < document_offsets.size(); ++document) {
      for (Index i = document_offsets[document - 1]; i + shift < document_offsets[document]; ++i) {
        shifted.tokens[i] = tokens[i + shift];
        shifted.targets[i] = targets[i + shift];
        shifted.mask[i] = 1;
        shifted.target_count += targets[i + shift] == kNoTarget ? 0 : 1;
      }
    }
  }
}

}  // namespace turnout
