#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/json.h"

namespace turnout {

constexpr const char* kNamedTemplatesFolder = "additional_chat_templates";

/// The files that go with a model's weights: its tokenizer, chat template, generation defaults,
/// and any code that its config names, which is never run.
/// They are carried from the source to the result unchanged, but for what is added below.
class TokenizerFiles {
 public:
  enum class Kind : std::uint8_t { none, bytes, other };

  TokenizerFiles() = default;
  explicit TokenizerFiles(const Path& folder);
  /// Just a tokenizer.json, under any name.
  static TokenizerFiles of_one_file(const Path& file);

  Kind kind() const { return kind_; }
  /// Adds a tokenizer whose ids are the bytes of UTF-8 text.
  void add_byte_tokenizer();
  /// Whether it has a tokenizer.json, and not ours of bytes.
  bool has_own_vocabulary() const { return kind_ == Kind::other && !fingerprint_.empty(); }
  /// Takes the other's files in place of its own of the same name, and all of the other's chat
  /// templates or vocabulary in place of all of its own.
  void update(const TokenizerFiles& other);
  /// `files` has their new contents by name.
  void replace(const Json& files);
  /// Leaves only the chat templates and the generation defaults.
  void remove_vocabulary();
  /// Removes what belongs to its model and not to the tokenizer. The generation defaults become
  /// just `token_ids`, as in {"eos_token_id": 2}.
  void leave_model(const Json& token_ids);
  void set_chat_template(const Path& file);
  /// Makes transformers stop generating at this token too.
  void add_end_token(Index token, const Json& model_config);
  void write(const Path& folder) const;

  /// By name, the files that decide the ids of text and chats.
  std::map<std::string, std::string> deciding_files() const;
  /// Equal for equal vocabularies, however their files were saved. Empty if there is none.
  const std::string& fingerprint() const { return fingerprint_; }
  /// Equal for equal chat templates, whichever files hold them.
  std::string templates_fingerprint() const;
  /// The ids of tokenizer.json's added tokens.
  const std::vector<Index>& added_tokens() const { return added_tokens_; }
  bool template_reads_date() const;
  /// generation_config.json's `eos_token_id`.
  std::vector<Index> end_tokens() const;
  /// That whole file, or an empty object.
  Json generation_config() const;

 private:
  void identify(const Path& folder);
  Json object_in(const char* name) const;
  /// The chat templates by name. The one for ordinary chats is called "default".
  std::map<std::string, std::string> templates() const;
  void set_templates(const std::map<std::string, std::string>& templates);

  std::map<std::string, std::string> contents_;
  Kind kind_ = Kind::none;
  std::string fingerprint_;
  std::vector<Index> added_tokens_;
};

}  // namespace turnout
