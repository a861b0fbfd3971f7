#include "hf/tokenizers/byte_tokenizer.h"

namespace turnout {
namespace {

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

}  // namespace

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

}  // namespace turnout
