#pragma once

#include <map>
#include <string>

#include "io/files.h"

namespace turnout {

/// The files that go with a model's weights: its tokenizer, chat template and generation defaults.
/// They are carried from the source to the result unchanged.
class TokenizerFiles {
 public:
  enum class Kind : std::uint8_t { none, bytes, other };

  TokenizerFiles() = default;
  explicit TokenizerFiles(const Path& folder);

  Kind kind() const { return kind_; }
  /// Adds a tokenizer whose ids are the bytes of UTF-8 text.
  void add_byte_tokenizer();
  void write(const Path& folder) const;

 private:
  std::map<std::string, std::string> contents_;
  Kind kind_ = Kind::none;
};

}  // namespace turnout
