#pragma once

#include <functional>
#include <optional>

#include "data/data_file.h"
#include "io/cache.h"

// The headers of token files. docs/data.md and docs/dev/formats.md describe them.

namespace turnout {

enum class TokenKind : std::uint8_t {
  bytes,      // Text, as it is.
  shard,      // An llm.c shard, which marks no documents.
  documents,  // A document may be split across sequences.
  chats,      // A chat is never split across sequences.
  pairs,      // Two chats at a time, the chosen and then the rejected, which share a sequence.
};

/// Whether its documents are packed whole.
constexpr bool holds_chats(TokenKind kind) {
  return kind == TokenKind::chats || kind == TokenKind::pairs;
}

struct TokenLayout {
  TokenKind kind = TokenKind::bytes;
  Index tokens = 0;
  Index first_byte = 0, token_bytes = 1;
  bool is_signed = false;
  bool has_mask = false;  // The top bit of a token is set if it is not to be predicted.

  Index documents = 1;
  /// Where the documents are listed, if that is another file.
  std::optional<DataFile> index{};
  /// Where a document ends, in tokens, given the file that lists it. Unset if there is one.
  std::function<Index(const DataFile&, Index)> document_end{};
  /// Whether the next document is from the same record. Only a prepared file has records.
  std::function<bool(const DataFile&, Index)> record_goes_on{};
  std::string note{};  // A prepared file's JSON.

  /// Returns nothing for a file that has no header of tokens.
  static std::optional<TokenLayout> read(const DataFile& file);
};

}  // namespace turnout
