#include "io/token_file.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "io/text.h"

namespace turnout {
namespace {

constexpr Index kHeaderBytes = 1024;  // 256 int32: magic, version, token count, then unused.
constexpr std::int32_t kMagic16 = 20240520;
constexpr std::int32_t kMagic32 = 20240801;
constexpr std::int32_t kMagicEvaluation = 20240522;
constexpr Index kPartBytes = Index{1} << 20;
constexpr Index kMostParts = 256;

template <class Integer>
Integer integer_at(std::string_view bytes, Index index) {
  Integer value = 0;
  std::memcpy(&value, bytes.data() + index * sizeof value, sizeof value);
  return value;
}

// Read as bytes, these would train the model on their punctuation.
bool holds_records(std::string_view extension) {
  constexpr std::array kExtensions{".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"};
  return std::ranges::count(kExtensions, extension) > 0;
}

}  // namespace

TokenFile::TokenFile(Path path, Index vocabulary)
    : path_(std::move(path)),
      vocabulary_(vocabulary),
      file_(std::make_unique<MappedFile>(path_)),
      tokens_(file_->bytes()) {
  const std::string extension = lowercase(path_.extension().string());
  const std::int32_t magic = tokens_.size() >= 4 ? integer_at<std::int32_t>(tokens_, 0) : 0;
  require(magic != kMagicEvaluation,
          "{}: this is an llm.c multiple-choice file; give a shard of training tokens",
          path_.string());
  if (magic == kMagic16 || magic == kMagic32) {
    read_shard_header();
  } else {
    require(extension != ".bin",
            "{}: it has no llm.c header, and other token files are not supported; if it is text, "
            "name it .txt",
            path_.string());
    require(!holds_records(extension),
            "{}: {} records are not supported; extract their text, or name the file .txt to train "
            "on its raw bytes",
            path_.string(), extension);
    for (const std::string_view part : checked_parts()) require_plain_text(part, path_);
    if (vocabulary_ >= 256) return;
  }

  std::vector<Index> tokens;
  for (const std::string_view part : checked_parts()) {
    tokens.resize(part.size() / token_bytes_);
    read((part.data() - tokens_.data()) / token_bytes_, std::ssize(tokens), tokens.data());
  }
}

void TokenFile::read_shard_header() {
  require(std::ssize(tokens_) >= kHeaderBytes,
          "{}: the shard is truncated within its header; copy it again", path_.string());
  const bool is_wide = integer_at<std::int32_t>(tokens_, 0) == kMagic32;
  const auto version = integer_at<std::int32_t>(tokens_, 1);
  const Index count = integer_at<std::int32_t>(tokens_, 2);
  require(version == (is_wide ? 7 : 1), "{}: llm.c shard version {} is unknown; write version {}",
          path_.string(), version, is_wide ? 7 : 1);
  token_bytes_ = is_wide ? 4 : 2;
  tokens_.remove_prefix(kHeaderBytes);
  require(count * token_bytes_ == std::ssize(tokens_),
          "{}: its header counts {} tokens of {} bytes, but {} bytes follow, so it is {}; copy it "
          "again",
          path_.string(), count, token_bytes_, tokens_.size(),
          count > size() ? "truncated" : "damaged");
}

std::vector<std::string_view> TokenFile::checked_parts() const {
  const Index all = ceil_div(std::ssize(tokens_), kPartBytes);
  const Index count = std::min(all, kMostParts);
  std::vector<std::string_view> parts;
  parts.reserve(count);
  for (Index i = 0; i < count; ++i) {
    parts.push_back(
        tokens_.substr(i * (all - 1) / std::max<Index>(count - 1, 1) * kPartBytes, kPartBytes));
  }
  return parts;
}

void TokenFile::read(Index first, Index count, Index* target) const {
  expect(first >= 0 && first + count <= size());
  for (Index i = 0; i < count; ++i) {
    target[i] = token_bytes_ == 1   ? integer_at<std::uint8_t>(tokens_, first + i)
                : token_bytes_ == 2 ? integer_at<std::uint16_t>(tokens_, first + i)
                                    : integer_at<std::uint32_t>(tokens_, first + i);
    if (target[i] >= vocabulary_) {
      refuse("{}: token {} is {}, but the model's vocab_size is {}; use a model that fits the data",
             path_.string(), first + i, target[i], vocabulary_);
    }
  }
}

void TokenFile::identify(Checksum& checksum) const {
  checksum.add(token_bytes_).add(size());
  for (const std::string_view part : checked_parts()) checksum.add(part);
}

}  // namespace turnout
