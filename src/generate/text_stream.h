#pragma once

#include "generate/batcher.h"
#include "hf/tokenizers/tokenizer.h"

namespace turnout {

/// Turns the tokens after a prompt into text, as they come.
class TextStream {
 public:
  TextStream(Tokenizer& tokenizer, std::span<const Index> prompt);

  /// Returns the text that this token completes. An end has none of its own.
  std::string add(const NewToken& token);
  /// Returns the text of a whole reply, which has no end.
  std::string add_all(std::span<const Index> tokens);

 private:
  /// Returns the part of `recent_`'s text that has not been shown, and counts it as shown.
  std::string show(const std::string& recent_text);

  Tokenizer& tokenizer_;
  std::vector<Index> recent_;  // The last few that were shown, and then those that were not.
  Index shown_;
};

}  // namespace turnout
