#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/json.h"

namespace turnout {

/// The files that go with a model's weights: its tokenizer, chat template, generation defaults,
/// and any code that its config names, which is never run.
/// They are carried from the source to the result unchanged, but for what is added below.
class TokenizerFiles {
 public:
  enum class Kind : std::uint8_t { none, bytes, other };

  TokenizerFiles() = default;
  explicit TokenizerFiles(const Path& folder);

  Kind kind() const { return kind_; }
  /// Adds a tokenizer whose ids are the bytes of UTF-8 text.
  void add_byte_tokenizer();
  /// Takes the other's files in place of its own of the same name.
  void update(const TokenizerFiles& other);
  void set_chat_template(const Path& file);
  /// Makes transformers stop generating at this token too.
  void add_end_token(Index token, const Json& model_config);
  void write(const Path& folder) const;

  /// By name, those that decide the ids of text and chats.
  std::map<std::string, std::string> deciding_files() const;
  /// Equal for equal vocabularies, however their files were saved. Empty if there is none.
  const std::string& fingerprint() const { return fingerprint_; }
  bool template_reads_date() const;
  /// From generation_config.json.
  std::vector<Index> end_tokens() const;

 private:
  void identify(const Path& folder);
  Json generation_config() const;

  std::map<std::string, std::string> contents_;
  Kind kind_ = Kind::none;
  std::string fingerprint_;
};

}  // namespace turnout
