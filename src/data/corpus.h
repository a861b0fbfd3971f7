#pragma once

#include <functional>
#include <vector>

#include "data/token_batch.h"
#include "data/token_file.h"

namespace turnout {

/// Files cut into sequences of at most `seq_len` tokens, in which no token attends to, or predicts,
/// another document. Sequence i of a segment is its tokens i · seq_len to (i + 1) · seq_len,
/// inclusive; a shard is a segment, and so are neighbouring files of text or of documents. Chats
/// are not split: a sequence takes the next ones for as long as they fit, and a chat that is longer
/// than `seq_len` is a sequence of its own. The two chats of a preference pair count as one.
class Corpus {
 public:
  static constexpr Index kMostHeld = Index{64} << 20;

  struct Lengths {
    Index seq_len;
    Index max_len = seq_len;  // A longer chat is truncated to this.
  };

  /// What is lost to those lengths.
  struct Truncation {
    Index tail_tokens = 0;
    Index cut_chats = 0, emptied_chats = 0, cut_targets = 0;
  };

  /// With `keep_tails`, what is left after the last whole sequence of bytes or of a shard is a
  /// shorter one. For documents it always is. Corpora that are blended share one budget of memory,
  /// of which the earlier ones take `held_before`.
  Corpus(std::vector<TokenFile> files, Lengths lengths, bool keep_tails, Index held_before = 0);

  /// Small files are kept in memory. This is how much that is, and would be for other files.
  Index bytes_held() const { return bytes_held_; }
  static Index bytes_held_of(const std::vector<Path>& files);

  /// The length of the longest chat, in input tokens, and its file. It is 0 without chats.
  static std::pair<Index, Path> longest_chat(const std::vector<TokenFile>& files);
  /// The same for both chats of a pair together.
  static Index longest_pair(const std::vector<TokenFile>& files);

  const std::vector<TokenFile>& files() const { return files_; }
  Index sequences() const { return first_sequence_.back(); }
  Index tokens() const { return first_token_.back(); }
  Index chats() const;  // A pair has two.
  /// For messages: its first file, and its numbers of chats and tokens.
  std::string name() const;
  std::string summary() const;
  const Truncation& truncation() const { return truncation_; }
  /// It follows from the tokens, and not from the paths.
  Fingerprint fingerprint() const;

  /// Shuffles chats, or pairs, among the places of those of the same length. So the chats of a
  /// sorted file do not share a sequence with their neighbours, and the packing stays as it is.
  void shuffle_chats();

  void append(Index sequence, TokenBatch& batch) const;

 private:
  struct Segment {
    Index first_file, end_file;
    std::vector<Index> first_chats{};  // Each sequence's first chat, and then the number of chats.
  };

  Index pack_chats(Segment& segment);
  /// Returns how many input tokens the chat keeps, and counts what it loses.
  Index truncate_chat(const TokenFile& file, Index chat);
  /// A chat's tokens after truncation. Empty if no target would be left.
  std::vector<Index> kept_of_chat(const TokenFile& file, Index chat) const;
  std::vector<Index> kept_in_place_of(Index file, Index chat) const;
  void append_stretch(Index at, Index end, TokenBatch& batch) const;

  Index seq_len_, max_len_, bytes_held_ = 0;
  std::vector<TokenFile> files_;
  std::vector<Index> first_token_{0};  // For each file, counting over all files.
  std::vector<Segment> segments_;
  std::vector<Index> first_sequence_{0};  // For each segment.
  Truncation truncation_;
  // After a shuffle: each file's first document, and the one that takes each document's place, both
  // counted over all files.
  std::vector<Index> first_document_, shuffled_;
};

/// Numbered sequences, wherever they are from.
struct Sequences {
  Index count = 0;
  std::function<void(Index, TokenBatch&)> append{};

  /// The corpus's sequences [first, end).
  static Sequences of(Corpus corpus, Index first, Index end);
  static Sequences of(const Corpus& corpus) { return of(corpus, 0, corpus.sequences()); }
  Sequences followed_by(const Sequences& more) const;
  bool has_target() const;
};

}  // namespace turnout
