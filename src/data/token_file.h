#pragma once

#include <span>
#include <string>
#include <vector>

#include "data/token_layout.h"
#include "io/checksum.h"
#include "io/fingerprint.h"

namespace turnout {

/// Text, whose tokens are its bytes; an llm.c shard; Megatron's .bin; or a prepared file.
class TokenFile {
 public:
  /// Checks all of a file up to 256 MiB, and an even sample of a larger one.
  TokenFile(const Path& path, Index vocabulary);

  /// For messages. It is the path, unless the file was made from another.
  Path name;

  const Path& path() const { return file_.path(); }
  TokenKind kind() const { return layout_.kind; }
  const std::string& note() const { return layout_.note; }
  Index size() const { return runs_.empty() ? layout_.tokens : runs_.back().token; }
  Index file_bytes() const { return file_.size() + (layout_.index ? layout_.index->size() : 0); }
  /// Of all the file's tokens and documents, whatever is selected.
  Fingerprint fingerprint() const;
  /// Whether it is text with a byte-order mark or CRLF line ends.
  bool is_windows_text() const { return is_windows_text_; }

  Index documents() const { return runs_.empty() ? layout_.documents : runs_.back().document; }
  Index document_start(Index document) const {
    return document == 0 ? 0 : document_end(document - 1);
  }
  Index document_end(Index document) const;
  Index document_holding(Index token) const;
  /// Whether it was prepared from records. One record may have given several documents.
  bool has_records() const { return layout_.record_goes_on != nullptr; }
  /// Whether the next document is from the same record.
  bool record_goes_on(Index document) const;

  /// The same file with only the documents that are marked. A read may not span two of them.
  TokenFile select(const std::vector<bool>& is_kept) const;

  /// Reads the whole file now, so that later changes to it do not matter.
  void keep_in_memory();
  /// A token that is not to be predicted is given as its complement, so is negative. Refuses one
  /// outside the vocabulary, and a file that has changed.
  void read(Index first, std::span<Index> tokens) const;

  void require_sound_index(bool is_sound) const;

 private:
  // Neighbouring documents of a selection: where they start in it, and how many documents and
  // tokens of the file are left out before them. A last one marks the selection's end.
  struct Run {
    Index document, token, documents_skipped, tokens_skipped;
  };

  Run run_holding(Index Run::* counted, Index number) const;
  void check_sample();
  void check_documents();
  void decode(std::string_view bytes, Index first, Index* target) const;

  DataFile file_;
  TokenLayout layout_;
  Index vocabulary_;
  Checksum checksum_;      // It covers the size and the part that was checked.
  std::vector<Run> runs_;  // Empty unless it is a selection.
  bool is_windows_text_ = false;
};

}  // namespace turnout
