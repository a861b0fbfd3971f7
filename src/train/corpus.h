#pragma once

#include <vector>

#include "io/token_file.h"
#include "train/engine/token_batch.h"

namespace turnout {

/// Files cut into sequences. Sequence i of a shard is its tokens i · seq_len to (i + 1) · seq_len,
/// inclusive. Neighbouring text files are joined and cut the same way, but no token attends to, or
/// predicts, another file.
class Corpus {
 public:
  /// With `keep_tails`, what is left after the last whole sequence is a shorter one.
  Corpus(const std::vector<Path>& files, Index vocabulary, Index seq_len, bool keep_tails);

  /// Small files are kept in memory. This is how much that is, and would be for other files.
  Index bytes_held() const { return bytes_held_; }
  static Index bytes_held_of(const std::vector<Path>& files);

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
  Index seq_len_, bytes_held_ = 0;
  std::vector<TokenFile> files_;
  std::vector<Index> first_token_{0};     // For each file, counting over all files.
  std::vector<Index> stream_start_{0};    // For each shard or run of text files, in those tokens.
  std::vector<Index> first_sequence_{0};  // Likewise, in sequences.
};

}  // namespace turnout
