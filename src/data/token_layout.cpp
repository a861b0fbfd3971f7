#include "data/token_layout.h"

#include <array>

#include "core/error.h"
#include "io/format_version.h"
#include "io/text.h"

namespace turnout {
namespace {

using namespace std::string_view_literals;

constexpr Index kShardHeaderBytes = 1024;  // 256 int32: magic, version, token count, then unused.
constexpr std::int32_t kMagic16 = 20240520;
constexpr std::int32_t kMagic32 = 20240801;
constexpr std::int32_t kMagicEvaluation = 20240522;
constexpr std::string_view kPreparedMagic = "turnout\0"sv;
constexpr int kPreparedVersion = 3;

template <class Integer>
Integer integer_in(const DataFile& file, Index offset) {
  return integer_at<Integer>(file.read(offset, sizeof(Integer)), 0);
}

TokenLayout shard_layout(const DataFile& file, std::string_view header) {
  const std::string path = file.path().string();
  require(std::ssize(header) == kShardHeaderBytes,
          "{}: the shard is truncated within its header; copy it again", path);
  const bool is_wide = integer_at<std::int32_t>(header, 0) == kMagic32;
  const auto version = integer_at<std::int32_t>(header, 1);
  require(version == (is_wide ? 7 : 1), "{}: llm.c shard version {} is unknown; write version {}",
          path, version, is_wide ? 7 : 1);
  const Index tokens = integer_at<std::int32_t>(header, 2), width = is_wide ? 4 : 2;
  const Index follow = file.size() - kShardHeaderBytes;
  require(tokens * width == follow,
          "{}: its header counts {} tokens of {} bytes, but {} bytes follow, so it is {}; copy it "
          "again",
          path, tokens, width, follow, tokens * width > follow ? "truncated" : "damaged");
  return {TokenKind::shard, tokens, kShardHeaderBytes, width};
}

TokenLayout prepared_layout(const DataFile& file, std::string_view header) {
  constexpr Index kHeaderBytes = 48;
  const auto check = [&](bool holds) {
    require(holds, "{}: it is truncated or damaged; remove it, and prepare it again",
            file.path().string());
  };
  check(std::ssize(header) >= kHeaderBytes);
  check_format_version({{kFormatVersionKey, integer_at<std::uint64_t>(header, 1)}},
                       kPreparedVersion, file.path());
  const auto field = [&](Index number) {
    const auto value = integer_at<Index>(header, number);
    check(value >= 0 && value <= file.size());
    return value;
  };
  constexpr std::array kKinds{TokenKind::documents, TokenKind::chats, TokenKind::pairs};
  const Index version = field(1), kind = field(2);
  const Index tokens = field(3), documents = field(4), note_bytes = field(5);
  const Index ends = kHeaderBytes + 4 * tokens, note = ends + 8 * documents;
  // From version 2, this bit of a document's end is set if the next is from the same record.
  const Index goes_on = version > 1 ? Index{1} << 62 : 0;
  check(kind <= (version > 2 ? 2 : 1) && note + note_bytes == file.size());
  const bool has_pairs = kKinds[kind] == TokenKind::pairs;
  check(!has_pairs || documents % 2 == 0);
  require(note_bytes <= kConfigLimits.bytes, "{}: its note has {} bytes, above the limit of {}",
          file.path().string(), note_bytes, kConfigLimits.bytes);
  return {.kind = kKinds[kind],
          .tokens = tokens,
          .first_byte = kHeaderBytes,
          .token_bytes = 4,
          .has_mask = true,
          .documents = documents,
          .document_end =
              [=](const DataFile& own, Index document) {
                return integer_in<Index>(own, ends + 8 * document) & ~goes_on;
              },
          .record_goes_on =
              [=](const DataFile& own, Index document) {
                if (has_pairs) return document % 2 == 0;
                return (integer_in<Index>(own, ends + 8 * document) & goes_on) != 0;
              },
          .note = file.read(note, note_bytes)};
}

// Documents are runs of Megatron's "sequences", which lie end to end in the .bin.
TokenLayout megatron_layout(const DataFile& file, const DataFile& index) {
  constexpr Index kHeaderBytes = 34, kFurthest = Index{1} << 60;
  constexpr std::array<Index, 9> kWidths{0, 1, 1, 2, 4,
                                         8, 0, 0, 2};  // Bytes, by Megatron's type code.
  const std::string path = index.path().string(), header = index.read(0, kHeaderBytes);
  require(std::ssize(header) == kHeaderBytes && header.starts_with("MMIDIDX\0\0"sv) &&
              integer_at<Index>(header.substr(9), 0) == 1,
          "{}: this is not a Megatron index of version 1; write it again with preprocess_data.py",
          path);
  const auto code = static_cast<unsigned char>(header[17]);
  require(code < kWidths.size() && kWidths[code] > 0,
          "{}: its type code is {}, which is not a kind of integer", path, code);
  const Index width = kWidths[code];
  const auto sequences = integer_at<Index>(header.substr(18), 0),
             marks = integer_at<Index>(header.substr(18), 1);
  const bool is_sane =
      sequences >= 0 && sequences < index.size() && marks > 0 && marks < index.size();
  const Index pointers = kHeaderBytes + (is_sane ? 4 * sequences : 0),
              firsts = pointers + (is_sane ? 8 * sequences : 0);
  require(is_sane && firsts + 8 * marks == index.size(),
          "{}: its size does not match its header, so it is truncated, damaged or multimodal; copy "
          "it again",
          path);
  // In bytes; -1 if it is damaged.
  const auto end_before = [=](const DataFile& list, Index sequence) -> Index {
    if (sequence == 0) return 0;
    const auto start = integer_in<Index>(list, pointers + 8 * (sequence - 1));
    const Index length = integer_in<std::int32_t>(list, kHeaderBytes + 4 * (sequence - 1));
    return start < 0 || start > kFurthest || length < 0 ? -1 : start + width * length;
  };
  const Index bytes = end_before(index, sequences);
  require(bytes >= 0 && bytes % width == 0 && integer_in<Index>(index, firsts) == 0,
          "{}: its list of documents is damaged; copy or make it again", path);
  require(bytes == file.size(), "{}: it has {} bytes, but {} describes {}; copy both again",
          file.path().string(), file.size(), path, bytes);

  const auto document_end = [=](const DataFile& list, Index document) -> Index {
    const auto next = integer_in<Index>(list, firsts + 8 * (document + 1));
    if (next == sequences) return bytes / width;
    if (next < 0 || next > sequences) return -1;
    const auto start = integer_in<Index>(list, pointers + 8 * next);
    return start >= 0 && start == end_before(list, next) && start % width == 0 ? start / width : -1;
  };
  return {.kind = TokenKind::documents,
          .tokens = bytes / width,
          .token_bytes = width,
          .is_signed = code != 1 && code != 8,
          .documents = marks - 1,
          .index = index,
          .document_end = document_end};
}

}  // namespace

std::optional<TokenLayout> TokenLayout::read(const DataFile& file) {
  const Path index = Path(file.path()).replace_extension(".idx");
  if (file.path().extension() == ".bin" && std::filesystem::exists(index))
    return megatron_layout(file, DataFile(index));
  const std::string header = file.read(0, kShardHeaderBytes);
  if (header.starts_with(kPreparedMagic) || file.path().extension() == kPreparedExtension) {
    require(header.starts_with(kPreparedMagic),
            "{}: 'turnout prepare' did not write this; if it is text, name it .txt",
            file.path().string());
    return prepared_layout(file, header);
  }
  const std::int32_t magic = header.size() >= 4 ? integer_at<std::int32_t>(header, 0) : 0;
  require(magic != kMagicEvaluation,
          "{}: this is an llm.c multiple-choice file; give a shard of training tokens",
          file.path().string());
  if (magic == kMagic16 || magic == kMagic32) return shard_layout(file, header);
  require(
      lowercase(file.path().extension().string()) != ".bin",
      "{}: it has no llm.c header, and no Megatron .idx is beside it; if it is text, name it .txt",
      file.path().string());
  return std::nullopt;
}

}  // namespace turnout
