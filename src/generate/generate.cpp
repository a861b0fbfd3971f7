#include <algorithm>

#include "core/error.h"
#include "generate/generator.h"
#include "generate/text_stream.h"
#include "io/files.h"

namespace turnout {
namespace {

EncodedPrompt only_prompt(const GenerateOptions& options, Generator& generator) {
  const PromptForm form = form_of(options);
  require(form.as_chat || !options.thinking.has_value(),
          "thinking is a switch of the chat template; set chat too");
  if (!options.prompt_ids.empty()) {
    require(options.prompt.empty() && !form.as_chat, "{} and prompt_ids are both set; keep one",
            form.as_chat ? "chat" : "prompt");
    return {options.prompt_ids, "prompt_ids"};
  }
  const std::string text = options.prompt.empty() ? "\n" : options.prompt;
  if (!generator.reads_bytes() || form.as_chat)
    return generator.tokenizer().encode_prompts({}, std::array{format_json(text)}, form).at(0);
  EncodedPrompt bytes;
  for (const char byte : text) bytes.ids.push_back(static_cast<unsigned char>(byte));
  return bytes;
}

std::vector<EncodedPrompt> all_prompts(const GenerateOptions& options, const Prompts& prompts,
                                       Generator& generator) {
  PromptForm form = form_of(options);
  form.columns = prompts.columns;
  std::vector<EncodedPrompt> encoded;
  if (prompts.ids.empty() && (!prompts.file.empty() || !prompts.records.empty())) {
    encoded = generator.tokenizer().encode_prompts(prompts.file, prompts.records, form);
    require(!encoded.empty(), "{}: it has no prompts", prompts.file.string());
  }
  for (EncodedPrompt& each : encoded) {
    if (!prompts.file.empty()) each.place = prompts.file.string() + ": " + each.place;
    require(each.is_chat || !options.thinking.has_value(),
            "{}: it is plain text, but thinking is a switch of the chat template; set chat too",
            each.place);
  }
  require(prompts.ids.empty() || !form.as_chat, "chat is set, but the prompts are token ids");
  for (const std::vector<Index>& ids : prompts.ids)
    encoded.push_back({ids, fmt::format("prompt {}", encoded.size() + 1)});
  return encoded;
}

}  // namespace

std::vector<Index> generate(const GenerateOptions& options,
                            const std::function<void(Index)>& on_token) {
  Generator generator(options);
  const bool is_text = options.prompt_ids.empty();
  const std::array requests{
      generator.request_for(only_prompt(options, generator), is_text, generator.tokens())};
  std::vector<Index> made;
  if (generator.tokens() == 0) return made;
  std::optional<TextStream> stream;
  if (is_text && !generator.reads_bytes())
    stream.emplace(generator.tokenizer(), requests[0].prompt);
  const auto show = [&](const NewToken& token) {
    made.push_back(token.id);
    if (on_token) on_token(token.id);
    if (is_text && options.on_text) {
      const std::string text =
          stream ? stream->add(token) : std::string(1, static_cast<char>(token.id));
      if (!text.empty()) options.on_text(text);
    }
    if (token.is_last && !token.is_end && std::ssize(made) < generator.tokens()) {
      generator.log().info("stopped at the model's max_position_embeddings, {}",
                           generator.spec().max_positions);
    }
  };
  generator.load(requests).run(requests, show, Batcher::Mode::stream);
  return made;
}

void generate_replies(const GenerateOptions& options, const Prompts& prompts,
                      const std::function<void(const Reply&)>& on_reply) {
  require(options.prompt.empty() && options.prompt_ids.empty(),
          "{} and prompts are both set; keep one",
          options.prompt.empty() ? "prompt_ids" : "prompt");
  const std::array are_given{!prompts.file.empty(), !prompts.records.empty(), !prompts.ids.empty()};
  require(std::ranges::count(are_given, true) <= 1,
          "prompts: give a file, records or token ids, and not several of those");
  if (!prompts.file.empty()) (void)InputFile(prompts.file);
  Generator generator(options);
  require(generator.tokens() > 0, "tokens must be 1 or more for prompts");
  const bool is_text = prompts.ids.empty();
  std::vector<Request> requests;
  std::vector<Reply> replies;
  for (EncodedPrompt& prompt : all_prompts(options, prompts, generator)) {
    replies.push_back({.reference = prompt.reference});
    requests.push_back(generator.request_for(std::move(prompt), is_text, generator.tokens()));
  }
  if (requests.empty()) return;
  std::vector<bool> is_whole(requests.size());
  std::size_t next = 0;
  const auto collect = [&](const NewToken& token) {
    Reply& reply = replies[token.request];
    reply.ids.push_back(token.id);
    if (!token.is_last) return;
    reply.has_ended = token.is_end;
    if (is_text) {
      reply.text =
          TextStream(generator.tokenizer(), requests[token.request].prompt)
              .add_all(std::span(reply.ids).first(reply.ids.size() - (token.is_end ? 1 : 0)));
    }
    is_whole[token.request] = true;
    for (; next < replies.size() && is_whole[next]; ++next)
      on_reply(std::exchange(replies[next], {}));
  };
  generator.load(requests).run(requests, collect, Batcher::Mode::batch);
}

}  // namespace turnout
