#include "model/files/tokenizer_files.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "io/checksum.h"
#include "io/plain_text.h"
#include "model/files/byte_tokenizer.h"
#include "model/key_reader.h"

namespace turnout {
namespace {

constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kChatTemplate = "chat_template.jinja";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kEndKey = "eos_token_id";
constexpr std::array kVocabularyFiles{kTokenizer, "tokenizer.model", "vocab.json",
                                      "tiktoken.model"};
constexpr std::array kDecidingFiles{kTokenizerConfig, "special_tokens_map.json", kChatTemplate,
                                    "chat_template.json"};
constexpr std::array kOtherFiles{"merges.txt", "added_tokens.json", kGenerationConfig};

bool is_model_code(const std::string& name) {
  return name.ends_with(".py") &&
         (name.starts_with("configuration_") || name.starts_with("modeling_") ||
          name.starts_with("tokenization_"));
}

std::vector<Index> end_tokens_in(Json config) {
  return KeyReader(config, Json::object(), kGenerationConfig).counts(kEndKey, Index{1} << 31);
}

}  // namespace

TokenizerFiles::TokenizerFiles(const Path& folder) {
  Index bytes = 0;
  const auto take = [&](const std::string& name) {
    if (!std::filesystem::exists(folder / name)) return false;
    bytes += InputFile(folder / name).size();
    require(bytes <= kListingLimits.bytes,
            "{}: with it, the tokenizer's files have {} bytes, above the limit of {}",
            (folder / name).string(), bytes, kListingLimits.bytes);
    contents_[name] = read_file(folder / name, kListingLimits.bytes);
    return true;
  };
  for (const char* name : kOtherFiles) take(name);
  for (const char* name : kDecidingFiles) take(name);
  for (const char* name : kVocabularyFiles) {
    if (take(name)) kind_ = Kind::other;
  }
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (is_model_code(entry.path().filename())) take(entry.path().filename());
  }
  identify(folder);
}

void TokenizerFiles::identify(const Path& folder) {
  if (!contents_.contains(kTokenizer)) return;
  const Json tokenizer = parse_json_object(contents_[kTokenizer], folder / kTokenizer);
  if (encodes_bytes(tokenizer)) kind_ = Kind::bytes;
  const Json::json_pointer vocabulary("/model/vocab");
  fingerprint_ =
      Checksum().add(tokenizer.contains(vocabulary) ? tokenizer[vocabulary].dump() : "").hex();
}

void TokenizerFiles::update(const TokenizerFiles& other) {
  for (const auto& [name, content] : other.contents_) contents_[name] = content;
  kind_ = other.kind_;
  fingerprint_ = other.fingerprint_;
}

// transformers prefers this file to the one in tokenizer_config.json.
void TokenizerFiles::set_chat_template(const Path& file) {
  std::string text = read_file(file, kConfigLimits.bytes);
  require_plain_text(text, file);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  require(text.find("messages") != std::string::npos && file.extension() != ".json",
          "chat_template: {} is not a Jinja template over `messages`; give a chat_template.jinja",
          file.string());
  contents_[kChatTemplate] = text;
}

std::map<std::string, std::string> TokenizerFiles::deciding_files() const {
  std::map<std::string, std::string> files = contents_;
  std::erase_if(files, [](const auto& file) {
    return file.first != kTokenizer && std::ranges::count(kDecidingFiles, file.first) == 0;
  });
  return files;
}

bool TokenizerFiles::template_reads_date() const {
  return std::ranges::any_of(kDecidingFiles, [&](const char* name) {
    return contents_.contains(name) && contents_.at(name).find("strftime_now") != std::string::npos;
  });
}

Json TokenizerFiles::generation_config() const {
  if (!contents_.contains(kGenerationConfig)) return Json::object();
  return parse_json_object(contents_.at(kGenerationConfig), kGenerationConfig, kConfigLimits);
}

std::vector<Index> TokenizerFiles::end_tokens() const { return end_tokens_in(generation_config()); }

// Without the file transformers takes these tokens from config.json, so a new one starts with them.
void TokenizerFiles::add_end_token(Index token, const Json& model_config) {
  const bool has_file = contents_.contains(kGenerationConfig);
  Json config = generation_config();
  for (const char* key : {"bos_token_id", kEndKey, "pad_token_id"}) {
    if (!has_file && !model_config.value(key, Json()).is_null()) config[key] = model_config[key];
  }
  std::vector<Index> ends = end_tokens_in(config);
  if (std::ranges::count(ends, token) > 0) return;
  ends.push_back(token);
  config[kEndKey] = ends;
  contents_[kGenerationConfig] = format_json(config);
}

void TokenizerFiles::add_byte_tokenizer() {
  contents_[kTokenizer] = format_json(byte_tokenizer());
  contents_[kTokenizerConfig] = format_json({{"tokenizer_class", "PreTrainedTokenizerFast"},
                                             {"model_input_names", {"input_ids", "attention_mask"}},
                                             {"clean_up_tokenization_spaces", false}});
  identify({});
}

void TokenizerFiles::write(const Path& folder) const {
  for (const auto& [name, content] : contents_) write_file(folder / name, content);
}

}  // namespace turnout
