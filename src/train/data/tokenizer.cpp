#include "train/data/tokenizer.h"

#include <ctime>

#include "core/error.h"
#include "io/checksum.h"

namespace turnout {

std::string Tokenizer::fingerprint() const {
  Checksum checksum;
  for (const auto& [name, content] : files_.deciding_files()) checksum.add(name).add(content);
  return checksum.add(model_type_).add(date_).hex();
}

std::string Tokenizer::template_fingerprint() const {
  Checksum checksum;
  for (const auto& [name, content] : files_.deciding_files()) {
    if (name != "tokenizer.json") checksum.add(content);
  }
  return checksum.hex();
}

Json Tokenizer::ask(const Json& request, const std::string& purpose, const Notify& notify) {
  if (!helper_) {
    require(!files_.fingerprint().empty(),
            "{} needs the model's tokenizer.json, which it lacks; transformers writes one with "
            "AutoTokenizer.from_pretrained(model).save_pretrained(model)",
            purpose);
    helper_.emplace(purpose).ask({{"do", "open"},
                                  {"files", files_.deciding_files()},
                                  {"model_type", model_type_},
                                  {"date", date_.empty() ? today() : date_}});
  }
  return helper_->ask(request, notify);
}

void Tokenizer::prepare(const Path& source, const Path& target,
                        const std::vector<std::string>& columns, const Notify& notify) {
  ask({{"do", "prepare"},
       {"source", PythonHelper::json_from(source)},
       {"target", PythonHelper::json_from(target)},
       {"columns", columns},
       {"origin", {{"vocabulary", files_.fingerprint()}, {"template", template_fingerprint()}}}},
      source.string() + ": tokenising it", notify);
}

std::vector<Index> Tokenizer::encode(const std::string& text, bool as_chat) {
  return ask({{"do", "encode"}, {"text", text}, {"as_chat", as_chat}}, "prompt: tokenising it");
}

std::string Tokenizer::decode(std::span<const Index> ids) {
  return ask({{"do", "decode"}, {"ids", std::vector(ids.begin(), ids.end())}},
             "showing tokens as text");
}

std::vector<Index> Tokenizer::end_tokens(bool as_chat) {
  return ask({{"do", "end_tokens"}, {"as_chat", as_chat}}, "prompt: tokenising it");
}

std::string today() {
  const std::time_t time = std::time(nullptr);
  std::tm local{};
  localtime_r(&time, &local);
  return fmt::format("{}-{:02}-{:02}", local.tm_year + 1900, local.tm_mon + 1, local.tm_mday);
}

}  // namespace turnout
