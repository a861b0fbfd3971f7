#include "cli/generate.h"

#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <iostream>
#include <iterator>

#include "cli/progress.h"
#include "core/error.h"
#include "generate/conversation.h"
#include "io/text.h"

namespace turnout::cli {
namespace {

// A reader that has gone, or a full disk, ends the work.
void print_text(std::string_view text) {
  static const bool on_terminal = isatty(STDOUT_FILENO) == 1;
  write_text(stdout, on_terminal ? printable(text) : std::string(text));
  if (std::ferror(stdout) != 0) throw std::runtime_error("cannot write to standard output");
}

// Standard input, unless it is a terminal or another device, without the line end that `echo` adds.
std::string piped_text() {
  struct stat input{};
  if (fstat(STDIN_FILENO, &input) != 0 || S_ISCHR(input.st_mode)) return "";
  std::string text(std::istreambuf_iterator<char>(std::cin), {});
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

bool is_blank(std::string_view line) { return line.find_first_not_of(" \t\r") == line.npos; }

void print_continuation(GenerateOptions& options) {
  const bool is_chat = options.chat || !options.system.empty();
  // Held back until the first token, so that an error is not preceded by half a line.
  std::string pending =
      is_chat ? "" : options.prompt + fmt::format("{}", fmt::join(options.prompt_ids, " "));
  options.on_text = [&](std::string_view text) {
    print_text(std::exchange(pending, "").append(text));
  };
  generate(options, [&](std::int64_t token) {
    if (!options.prompt_ids.empty()) options.on_text(fmt::format(" {}", token));
  });
  options.on_text("\n");
}

void print_replies(const GenerateRequest& request) {
  Prompts prompts{.columns = request.columns};
  if (request.prompts != "-") prompts.file = request.prompts;
  for (std::string line; prompts.file.empty() && std::getline(std::cin, line);) {
    if (!is_blank(line)) prompts.records.push_back(line);
  }
  require(!prompts.file.empty() || !prompts.records.empty(),
          "prompts is '-', but standard input has no records");
  generate_replies(request.options, prompts, [](const Reply& reply) {
    nlohmann::ordered_json line{
        {"reply", reply.text}, {"ids", reply.ids}, {"ended", reply.has_ended}};
    if (reply.reference) line["reference"] = *reply.reference;
    print_text(line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
  });
}

void chat_on_terminal(GenerateOptions& options, Index max_len) {
  options.on_text = print_text;
  Conversation conversation(options, max_len);
  options.on_message(
      "Ctrl-D ends the chat, and /clear starts it anew. A line that ends in \\ goes on.");
  std::string message;
  for (std::string line; fmt::print(stderr, "> "), std::getline(std::cin, line);) {
    message += line;
    if (line.ends_with('\\')) {
      message.back() = '\n';
      continue;
    }
    try {
      if (message.starts_with("/clear") && is_blank(message.substr(std::strlen("/clear")))) {
        conversation.clear();
      } else if (!is_blank(message)) {
        conversation.reply_to(message);
      }
    } catch (const InputError& error) {
      options.on_message(error.what());
    }
    message.clear();
  }
  fmt::print(stderr, "\n");
}

}  // namespace

void print_generation(GenerateRequest request) {
  GenerateOptions& options = request.options;
  const bool has_file = !request.prompts.empty();
  const bool has_prompt = has_file || !options.prompt.empty() || !options.prompt_ids.empty();
  require(has_file || request.columns.empty(),
          "columns is set, but prompts is not; give a file of records");
  if (!has_prompt && form_of(options).as_chat && isatty(STDIN_FILENO) == 1)
    return chat_on_terminal(options, request.max_len.value_or(8192));
  require(!request.max_len, "max_len is only for a chat on a terminal; --tokens limits a reply");
  if (has_file) return print_replies(request);
  if (!has_prompt) options.prompt = piped_text();
  print_continuation(options);
}

}  // namespace turnout::cli
