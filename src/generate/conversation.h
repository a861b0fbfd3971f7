#pragma once

#include "generate/generator.h"

namespace turnout {

/// A chat of many turns. A turn reads only its new tokens, unless the template rewrites the earlier
/// ones, as some do to drop reasoning.
class Conversation {
 public:
  /// Loads the model, with a cache of at most `positions`. Replies go to `options.on_text`.
  Conversation(const GenerateOptions& options, Index positions);

  /// If it refuses the message, the conversation stays as it was.
  void reply_to(const std::string& message);
  void clear() { messages_ = Json::array(); }

 private:
  EncodedPrompt prompt_for(const Json& messages);

  const GenerateOptions& options_;
  Generator generator_;
  Index positions_;
  Batcher* batcher_ = nullptr;
  Json messages_ = Json::array();
};

}  // namespace turnout
