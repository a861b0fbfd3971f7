#include "model/tokenizer_files.h"

#include <array>

#include "io/json.h"

namespace turnout {
namespace {

constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr std::array kVocabularyFiles{kTokenizer, "tokenizer.model", "vocab.json"};
constexpr std::array kOtherFiles{
    kTokenizerConfig,      "merges.txt",         "added_tokens.json",     "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "generation_config.json"};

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
  const auto take = [&](const char* name) {
    if (!std::filesystem::exists(folder / name)) return false;
    contents_[name] = read_file(folder / name, Index{256} << 20);
    return true;
  };
  for (const char* name : kOtherFiles) take(name);
  for (const char* name : kVocabularyFiles) {
    if (take(name)) kind_ = Kind::other;
  }
  if (contents_.contains(kTokenizer) &&
      encodes_bytes(parse_json_object(contents_[kTokenizer], folder / kTokenizer))) {
    kind_ = Kind::bytes;
  }
}

void TokenizerFiles::add_byte_tokenizer() {
  contents_[kTokenizer] = format_json(byte_tokenizer());
  contents_[kTokenizerConfig] = format_json({{"tokenizer_class", "PreTrainedTokenizerFast"},
                                             {"model_input_names", {"input_ids", "attention_mask"}},
                                             {"clean_up_tokenization_spaces", false}});
  kind_ = Kind::bytes;
}

void TokenizerFiles::write(const Path& folder) const {
  for (const auto& [name, content] : contents_) write_file(folder / name, content);
}

}  // namespace turnout
