#include "hf/tokenizers/tokenizer.h"

#include <ctime>

#include "core/error.h"
#include "core/progress.h"
#include "io/checksum.h"

namespace turnout {
namespace {

constexpr const char* kTemplatesKey = "chat_templates";

}  // namespace

std::string Tokenizer::fingerprint() const {
  Checksum checksum;
  for (const auto& [name, content] : files_.deciding_files()) checksum.add(name).add(content);
  return checksum.add(model_type_).add(date_).add(rules_).hex();
}

// Notes from the first release have only a hash of all the files beside the vocabulary.
bool Tokenizer::has_templates_of(const Json& note) const {
  if (note.contains(kTemplatesKey)) return note[kTemplatesKey] == files_.templates_fingerprint();
  Checksum checksum;
  for (const auto& [name, content] : files_.deciding_files()) {
    const bool was_hashed = name != "tokenizer.json" && name != "added_tokens.json" &&
                            name.find('/') == std::string::npos;
    if (was_hashed) checksum.add(content);
  }
  return note.value("template", Json(checksum.hex())) == checksum.hex();
}

Json Tokenizer::files_for(const std::string& model_type) {
  return ask({{"do", "portable"}, {"model_type", model_type}}, "copying the model's tokenizer");
}

Json Tokenizer::ask(const Json& request, const std::string& purpose, const Log& log) {
  if (!helper_) {
    require(!files_.fingerprint().empty(),
            "{} needs the model's tokenizer.json, which it lacks; transformers writes one with "
            "AutoTokenizer.from_pretrained(model).save_pretrained(model)",
            purpose);
    helper_.emplace(purpose).ask({{"do", "open"},
                                  {"files", files_.deciding_files()},
                                  {"model_type", model_type_},
                                  {"rules", rules_},
                                  {"date", date_.empty() ? today() : date_}});
  }
  return helper_->ask(request, log);
}

void Tokenizer::prepare(const Path& source, const Path& target,
                        const std::vector<std::string>& columns, const Log& log) {
  ask({{"do", "prepare"},
       {"source", PythonHelper::json_from(source)},
       {"target", PythonHelper::json_from(target)},
       {"columns", columns},
       {"origin",
        {{"vocabulary", files_.fingerprint()}, {kTemplatesKey, files_.templates_fingerprint()}}}},
      source.string() + ": tokenising it", log);
}

std::vector<EncodedPrompt> Tokenizer::encode_prompts(const Path& file,
                                                     std::span<const std::string> records,
                                                     const PromptForm& form) {
  const std::string purpose = "tokenising prompts";
  ask({{"do", "open_prompts"},
       {"source", PythonHelper::json_from(file)},
       {"records", std::vector(records.begin(), records.end())},
       {"form",
        {{"as_chat", form.as_chat},
         {"system", form.system},
         {"thinking", form.thinking ? Json(*form.thinking) : Json()},
         {"columns", form.columns}}}},
      purpose);
  std::vector<EncodedPrompt> prompts;
  ProgressBar progress("tokenising", std::ssize(records));
  for (Json each; !(each = ask({{"do", "next_prompt"}}, purpose)).is_null(); progress.advance()) {
    prompts.push_back({each["ids"], each["place"], each["is_chat"]});
    if (each["reference"].is_string()) prompts.back().reference = each["reference"];
  }
  return prompts;
}

std::pair<std::string, std::string> Tokenizer::split_reply(std::span<const Index> ids) {
  return ask({{"do", "split_reply"}, {"ids", std::vector(ids.begin(), ids.end())}},
             "showing tokens as text");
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
