#pragma once

#include <optional>

#include "io/python_helper.h"
#include "model/files/source.h"

namespace turnout {

/// A model's tokenizer and chat template. They run in Python, which starts when first needed.
class Tokenizer {
 public:
  /// `date` is the one that a chat template sees.
  Tokenizer(const ModelSource& model, std::string date)
      : files_(model.tokenizer), model_type_(model.config.family->name), date_(std::move(date)) {}

  /// Changes when any text or chat might get other ids.
  std::string fingerprint() const;
  /// Changes with the chat template, and with the other files beside the vocabulary.
  std::string template_fingerprint() const;
  /// Writes the records of `source` as a prepared file.
  void prepare(const Path& source, const Path& target, const std::vector<std::string>& columns,
               const Notify& notify);
  /// With `as_chat`, it is a user's message, and the ids lead up to the reply.
  std::vector<Index> encode(const std::string& text, bool as_chat);
  std::string decode(std::span<const Index> ids);
  /// The tokenizer's own end of text, and in a chat the template's end of turn.
  std::vector<Index> end_tokens(bool as_chat);

 private:
  Json ask(const Json& request, const std::string& purpose, const Notify& notify = {});

  const TokenizerFiles& files_;
  std::string model_type_, date_;
  std::optional<PythonHelper> helper_;
};

/// In the local time zone, as in 2025-01-31.
std::string today();

}  // namespace turnout
