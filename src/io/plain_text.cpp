#include "io/plain_text.h"

#include <array>

#include "core/error.h"

namespace turnout {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view start, diagnosis;
};

constexpr std::array<Signature, 11> kSignatures{{
    {"\xff\xfe", "is UTF-16 or UTF-32; save it as UTF-8"},
    {"\xfe\xff", "is UTF-16; save it as UTF-8"},
    {"\x1f\x8b", "is compressed with gzip; unpack it"},
    {"\x28\xb5\x2f\xfd", "is compressed with zstd; unpack it"},
    {"\xfd\x37zXZ", "is compressed with xz; unpack it"},
    {"BZh91AY", "is compressed with bzip2; unpack it"},
    {"PK\x03\x04", "is a zip archive or an office document; extract its text"},
    {"%PDF-", "is a PDF; extract its text"},
    {"PAR1\x15", "is Parquet; extract its text"},
    {"MMIDIDX\0"sv, "is a Megatron index; name it .idx, and put its .bin beside it"},
    {"version https://git-lfs", "is a Git LFS pointer; run 'git lfs pull'"},
}};

}  // namespace

void require_plain_text(std::string_view bytes, const Path& source, Index offset) {
  for (const auto& [start, diagnosis] : kSignatures) {
    if (offset == 0 && bytes.starts_with(start)) refuse("{}: this {}", source.string(), diagnosis);
  }
  const std::size_t zero = bytes.find('\0');
  require(zero == std::string_view::npos,
          "{}: byte {} is zero, so this is binary, UTF-16 or damaged; it must be UTF-8 text",
          source.string(), offset + zero);
}

}  // namespace turnout
