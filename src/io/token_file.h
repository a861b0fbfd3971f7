#pragma once

#include <memory>
#include <string>
#include <vector>

#include "io/checksum.h"
#include "io/files.h"

namespace turnout {

/// Text, whose tokens are its bytes, or an llm.c shard of 16- or 32-bit tokens.
class TokenFile {
 public:
  /// Checks all of a file up to 256 MiB, and an even sample of a larger one.
  TokenFile(Path path, Index vocabulary);

  const Path& path() const { return path_; }
  bool is_text() const { return token_bytes_ == 1; }
  Index size() const { return std::ssize(tokens_) / token_bytes_; }
  /// Refuses a token outside the vocabulary.
  void read(Index first, Index count, Index* target) const;
  /// Adds the size and the checked part.
  void identify(Checksum& checksum) const;

 private:
  void read_shard_header();
  std::vector<std::string_view> checked_parts() const;

  Path path_;
  Index vocabulary_;
  std::unique_ptr<MappedFile> file_;
  std::string_view tokens_;
  Index token_bytes_ = 1;
};

}  // namespace turnout
