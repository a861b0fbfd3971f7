#include "generate/conversation.h"

#include "core/error.h"
#include "generate/text_stream.h"

namespace turnout {
namespace {

Json message_of(const char* role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

}  // namespace

Conversation::Conversation(const GenerateOptions& options, Index positions)
    : options_(options),
      generator_(options),
      positions_(std::min(positions, generator_.spec().max_positions)) {
  require(generator_.tokens() > 0, "tokens must be 1 or more for a chat");
  prompt_for(Json::array({message_of("user", "?")}));  // This refuses a model with no template.
  batcher_ = &generator_.load(positions_, 1);
}

EncodedPrompt Conversation::prompt_for(const Json& messages) {
  const std::array records{format_json(messages)};
  return generator_.tokenizer().encode_prompts({}, records, form_of(options_)).at(0);
}

void Conversation::reply_to(const std::string& message) {
  Json messages = messages_;
  messages.push_back(message_of("user", message));
  EncodedPrompt prompt = prompt_for(messages);
  const Index room = positions_ - std::ssize(prompt.ids) + 1;
  require(room > 0, "the chat would have {} tokens, but there is room for {}; /clear starts anew{}",
          prompt.ids.size(), positions_,
          positions_ < generator_.spec().max_positions ? ", and --max_len makes more room" : "");
  const Index limit = std::min(room, generator_.tokens());
  const std::array requests{generator_.request_for(std::move(prompt), true, limit)};
  TextStream stream(generator_.tokenizer(), requests[0].prompt);
  std::vector<Index> reply;
  bool has_ended = false;
  const auto show = [&](const NewToken& token) {
    const std::string text = stream.add(token);
    if (!token.is_end) reply.push_back(token.id);
    has_ended = token.is_end;
    options_.on_text(token.is_last ? text + "\n" : text);
  };
  batcher_->run(requests, show, Batcher::Mode::continued_stream);
  if (!has_ended)
    generator_.log().info("(cut off at {})", limit == room ? "the chat's limit" : "--tokens");
  const auto [reasoning, content] = generator_.tokenizer().split_reply(reply);
  messages.push_back(message_of("assistant", content));
  if (!reasoning.empty() && !content.empty()) messages.back()["reasoning_content"] = reasoning;
  messages_ = std::move(messages);
}

}  // namespace turnout
