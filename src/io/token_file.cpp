#include "io/token_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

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

}  // namespace

TokenFile::TokenFile(const Path& path, Index vocabulary)
    : path_(path), absolute_path_(std::filesystem::absolute(path)), vocabulary_(vocabulary) {
  const InputFile file(path_);
  file_bytes_ = file.size();
  modified_at_ = file.modified_at();
  const std::string header = file.read_up_to(0, kHeaderBytes);
  const std::int32_t magic = header.size() >= 4 ? integer_at<std::int32_t>(header, 0) : 0;
  require(magic != kMagicEvaluation,
          "{}: this is an llm.c multiple-choice file; give a shard of training tokens",
          path_.string());
  if (magic == kMagic16 || magic == kMagic32) {
    read_shard_header(header);
  } else {
    require_text_name();
  }
  check_sample(file);
}

void TokenFile::read_shard_header(std::string_view header) {
  require(std::ssize(header) == kHeaderBytes,
          "{}: the shard is truncated within its header; copy it again", path_.string());
  const bool is_wide = integer_at<std::int32_t>(header, 0) == kMagic32;
  const auto version = integer_at<std::int32_t>(header, 1);
  const Index count = integer_at<std::int32_t>(header, 2);
  require(version == (is_wide ? 7 : 1), "{}: llm.c shard version {} is unknown; write version {}",
          path_.string(), version, is_wide ? 7 : 1);
  header_bytes_ = kHeaderBytes;
  token_bytes_ = is_wide ? 4 : 2;
  require(kHeaderBytes + count * token_bytes_ == file_bytes_,
          "{}: its header counts {} tokens of {} bytes, but {} bytes follow, so it is {}; copy it "
          "again",
          path_.string(), count, token_bytes_, file_bytes_ - kHeaderBytes,
          count > size() ? "truncated" : "damaged");
}

void TokenFile::require_text_name() const {
  // Read as bytes, these would train the model on their punctuation.
  constexpr std::array kRecords{".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"};
  const std::string extension = lowercase(path_.extension().string());
  require(extension != ".bin",
          "{}: it has no llm.c header, and other token files are not supported; if it is text, "
          "name it .txt",
          path_.string());
  require(std::ranges::count(kRecords, extension) == 0,
          "{}: {} records are not supported; extract their text, or name the file .txt to train "
          "on its raw bytes",
          path_.string(), extension);
}

void TokenFile::check_sample(const InputFile& file) {
  const Index all = ceil_div(file_bytes_ - header_bytes_, kPartBytes);
  const Index parts = std::min(all, kMostParts);
  checksum_.add(token_bytes_).add(size());
  std::vector<Index> tokens;
  for (Index i = 0; i < parts; ++i) {
    const Index offset = i * (all - 1) / std::max<Index>(parts - 1, 1) * kPartBytes;
    const std::string part = file.read_up_to(header_bytes_ + offset, kPartBytes);
    checksum_.add(part);
    if (is_text()) {
      require_plain_text(part, path_, offset);
    } else {
      tokens.resize(part.size() / token_bytes_);
      decode(part, offset / token_bytes_, tokens.data());
    }
  }
}

// Not held open, because a corpus may have more files than a process may open.
InputFile TokenFile::reopen() const {
  InputFile file(absolute_path_);
  require(file.size() == file_bytes_ && file.modified_at() == modified_at_,
          "{}: it changed while it was in use; restore it, and run the command again",
          path_.string());
  return file;
}

void TokenFile::keep_in_memory() { copy_ = reopen().read_up_to(0, file_bytes_); }

void TokenFile::read(Index first, Index count, Index* target) const {
  expect(first >= 0 && first + count <= size());
  const Index offset = header_bytes_ + first * token_bytes_;
  const Index bytes = count * token_bytes_;
  decode(copy_.empty() ? reopen().read_up_to(offset, bytes) : copy_.substr(offset, bytes), first,
         target);
}

void TokenFile::decode(std::string_view bytes, Index first, Index* target) const {
  for (Index i = 0, count = std::ssize(bytes) / token_bytes_; i < count; ++i) {
    target[i] = token_bytes_ == 1   ? integer_at<std::uint8_t>(bytes, i)
                : token_bytes_ == 2 ? integer_at<std::uint16_t>(bytes, i)
                                    : integer_at<std::uint32_t>(bytes, i);
    if (target[i] >= vocabulary_) {
      refuse("{}: token {} is {}, but the model's vocab_size is {}; use a model that fits the data",
             path_.string(), first + i, target[i], vocabulary_);
    }
  }
}

}  // namespace turnout
