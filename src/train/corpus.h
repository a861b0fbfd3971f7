#pragma once

#include <span>
#include <vector>

#include "io/token_file.h"

namespace turnout {

/// Sequences end to end, on the host. MicroBatch describes the members.
struct TokenBatch {
  std::vector<Index> tokens, targets, positions;
  std::vector<Index> document_offsets{0};
  Index longest_document = 0;
  Index target_count = 0;

  /// Adds tokens that attend only to each other. Each predicts the next, and the last `follower`,
  /// which may be kNoTarget.
  void add_document(std::span<const Index> ids, Index follower, Index first_position = 0);
};

/// Files cut into sequences. Sequence i of a shard is its tokens i · seq_len to (i + 1) · seq_len,
/// inclusive. Neighbouring text files are joined and cut the same way, but no token attends to, or
/// predicts, another file.
class Corpus {
 public:
  /// With `keep_tails`, what is left after the last whole sequence is a shorter one.
  Corpus(const std::vector<Path>& files, Index vocabulary, Index seq_len, bool keep_tails);

  Index sequences() const { return first_sequence_.back(); }
  Index tokens() const { return first_token_.back(); }
  /// Null if all are shards.
  const TokenFile* first_text_file() const;
  /// By content. Null if there is none.
  const TokenFile* first_file_shared_with(const Corpus& other) const;
  /// Of the tokens, and not of the paths.
  std::string fingerprint() const;

  void append(Index sequence, TokenBatch& batch) const;

 private:
  Index seq_len_;
  std::vector<TokenFile> files_;
  std::vector<Index> first_token_{0};     // For each file, counting over all files.
  std::vector<Index> stream_start_{0};    // For each shard or run of text files, in those tokens.
  std::vector<Index> first_sequence_{0};  // Likewise, in sequences.
};

}  // namespace turnout
