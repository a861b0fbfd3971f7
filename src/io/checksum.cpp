#include "io/checksum.h"

#include <fmt/format.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace turnout {

Checksum& Checksum::add(std::string_view bytes) {
  value_ = XXH3_64bits_withSeed(bytes.data(), bytes.size(), value_);
  return *this;
}

Checksum& Checksum::add(Index number) { return add(std::to_string(number)); }

Checksum& Checksum::add_file(const Path& path) {
  constexpr Index kPiece = Index{1} << 20;
  const InputFile file(path);
  for (Index at = 0; at < file.size(); at += kPiece) add(file.read_up_to(at, kPiece));
  return *this;
}

std::string Checksum::hex() const { return fmt::format("{:016x}", value_); }

}  // namespace turnout
