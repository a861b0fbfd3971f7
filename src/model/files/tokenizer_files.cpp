#include "model/files/tokenizer_files.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "io/checksum.h"
#include "io/json.h"
#include "io/text.h"
#include "model/key_reader.h"

namespace turnout {
namespace {

constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kChatTemplate = "chat_template.jinja";
constexpr const char* kGenerationConfig = "generation_config.json";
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

// Byte-level BPE names each byte by a character: a printable Latin-1 byte by its own, and the
// others by U+0100 onwards, in order.
Json byte_vocabulary() {
  Json vocabulary;
  for (int byte = 0, spare = 0x100; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    const int code = printable ? byte : spare++;
    const std::string utf8 = code < 0x80 ? std::string{static_cast<char>(code)}
                                         : std::string{static_cast<char>(0xc0 | code >> 6),
                                                       static_cast<char>(0x80 | (code & 0x3f))};
    vocabulary[utf8] = byte;
  }
  return vocabulary;
}

Json byte_tokenizer() {
  const Json byte_level = {{"type", "ByteLevel"},
                           {"add_prefix_space", false},
                           {"trim_offsets", false},
                           {"use_regex", false}};
  return {{"version", "1.0"},
          {"added_tokens", Json::array()},
          {"normalizer", nullptr},
          {"pre_tokenizer", byte_level},
          {"decoder", byte_level},
          {"model", {{"type", "BPE"}, {"vocab", byte_vocabulary()}, {"merges", Json::array()}}}};
}

// Compares what decides the ids, so that a copy which transformers saved again still counts.
bool encodes_bytes(const Json& tokenizer) {
  const Json ours = byte_tokenizer();
  for (const char* path : {"/added_tokens", "/normalizer", "/pre_tokenizer/type",
                           "/pre_tokenizer/add_prefix_space", "/model/vocab", "/model/merges"}) {
    const Json::json_pointer pointer(path);
    if (!tokenizer.contains(pointer) || tokenizer[pointer] != ours[pointer]) return false;
  }
  return true;
}

}  // namespace

TokenizerFiles::TokenizerFiles(const Path& folder) {
  const auto take = [&](const std::string& name) {
    if (!std::filesystem::exists(folder / name)) return false;
    contents_[name] = read_file(folder / name, Index{256} << 20);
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
  std::string text = read_file(file, Index{16} << 20);
  require_plain_text(text, file);
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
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

std::vector<Index> TokenizerFiles::end_tokens() const {
  if (!contents_.contains(kGenerationConfig)) return {};
  Json config = parse_json_object(contents_.at(kGenerationConfig), kGenerationConfig);
  return KeyReader(config, Json::object(), kGenerationConfig)
      .counts("eos_token_id", Index{1} << 31);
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
