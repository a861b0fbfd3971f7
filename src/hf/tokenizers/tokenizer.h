#pragma once

#include <optional>

#include "hf/tokenizers/tokenizer_files.h"
#include "io/python_helper.h"

namespace turnout {

/// The version of the rules by which files become a run's tokens and sequences. A run keeps those
/// that it began with, because its steps must not change. docs/dev/formats.md lists them.
constexpr int kLatestDataVersion = 3;

struct PromptForm {
  bool as_chat = false;  // A plain text is a user's message.
  std::string system{};
  std::optional<bool> thinking{};  // If absent, the record or the template decides.
  std::vector<std::string> columns{};
};

struct EncodedPrompt {
  std::vector<Index> ids;
  std::string place = "prompt";  // For messages.
  bool is_chat = false;          // It went through the chat template.
  std::optional<std::string> reference{};
};

/// A model's tokenizer and chat template. They run in Python, which starts when first needed.
class Tokenizer {
 public:
  /// `date` is the one that a chat template sees. `rules` is the version of the rules by which
  /// records become tokens.
  Tokenizer(const TokenizerFiles& files, std::string_view model_type, std::string date,
            int rules = kLatestDataVersion)
      : files_(files), model_type_(model_type), date_(std::move(date)), rules_(rules) {}

  /// Changes when any text or chat might get other ids.
  std::string fingerprint() const;
  /// Whether a prepared file with this note was made with the same chat templates.
  bool has_templates_of(const Json& note) const;
  /// The files to replace, so that transformers gives the same ids in the folder of another type of
  /// model, or with "" in that of an adapter. It chooses a tokenizer's class by that type.
  Json files_for(const std::string& model_type);
  /// Writes the records of `source` as a prepared file.
  void prepare(const Path& source, const Path& target, const std::vector<std::string>& columns,
               const Log& log);
  /// Tokenises the records of a file, or else those given as JSON, up to their last replies.
  std::vector<EncodedPrompt> encode_prompts(const Path& file, std::span<const std::string> records,
                                            const PromptForm& form);
  /// A reply's reasoning and its content, without the model's tokens around them.
  std::pair<std::string, std::string> split_reply(std::span<const Index> ids);
  std::string decode(std::span<const Index> ids);
  /// The tokenizer's own end of text, and in a chat the template's end of turn.
  std::vector<Index> end_tokens(bool as_chat);

 private:
  Json ask(const Json& request, const std::string& purpose, const Log& log = {});

  const TokenizerFiles& files_;
  std::string model_type_, date_;
  int rules_;
  std::optional<PythonHelper> helper_;
};

/// The date in the local time zone, as in 2025-01-31.
std::string today();

}  // namespace turnout
