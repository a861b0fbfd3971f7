#pragma once

#include <optional>

#include "io/python_helper.h"
#include "model/files/tokenizer_files.h"

namespace turnout {

/// A model's tokenizer and chat template. They run in Python, which starts when first needed.
class Tokenizer {
 public:
  /// `date` is the one that a chat template sees.
  Tokenizer(const TokenizerFiles& files, std::string date)
      : files_(files), date_(std::move(date)) {}

  /// Changes when any text or chat might get other ids.
  std::string fingerprint() const;
  /// Writes the records of `source` as a prepared file.
  void prepare(const Path& source, const Path& target, const std::vector<std::string>& columns,
               const Notify& notify);
  /// With `as_chat`, it is a user's message, and the ids lead up to the reply.
  std::vector<Index> encode(const std::string& text, bool as_chat);
  std::string decode(std::span<const Index> ids);
  /// The tokenizer's own end of text, if it has one.
  std::vector<Index> end_tokens();

 private:
  Json ask(const Json& request, const std::string& purpose, const Notify& notify = {});

  const TokenizerFiles& files_;
  std::string date_;
  std::optional<PythonHelper> helper_;
};

/// In the local time zone, as in 2025-01-31.
std::string today();

}  // namespace turnout
