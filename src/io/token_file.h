#pragma once

#include <string>

#include "io/checksum.h"
#include "io/files.h"

namespace turnout {

/// Text, whose tokens are its bytes, or an llm.c shard of 16- or 32-bit tokens.
///
/// It is read rather than mapped: a mapped file that someone shortens kills the process.
class TokenFile {
 public:
  /// Checks all of a file up to 256 MiB, and an even sample of a larger one.
  TokenFile(const Path& path, Index vocabulary);

  const Path& path() const { return path_; }
  bool is_text() const { return token_bytes_ == 1; }
  Index size() const { return (file_bytes_ - header_bytes_) / token_bytes_; }
  Index file_bytes() const { return file_bytes_; }
  /// Of the size and the checked part.
  std::string fingerprint() const { return checksum_.hex(); }

  /// After this, changes to the file do not matter.
  void keep_in_memory();
  /// Refuses a token outside the vocabulary, and a file that has changed.
  void read(Index first, Index count, Index* target) const;

 private:
  void read_shard_header(std::string_view header);
  void require_text_name() const;
  void check_sample(const InputFile& file);
  void decode(std::string_view bytes, Index first, Index* target) const;
  InputFile reopen() const;

  Path path_, absolute_path_;
  Index vocabulary_;
  Index file_bytes_ = 0, modified_at_ = 0, header_bytes_ = 0, token_bytes_ = 1;
  Checksum checksum_;
  std::string copy_;
};

}  // namespace turnout
