#include "io/checksum.h"

#include <fmt/format.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/interruption.h"

namespace turnout {

Checksum& Checksum::add(std::string_view bytes) {
  value_ = XXH3_64bits_withSeed(bytes.data(), bytes.size(), value_);
  return *this;
}

Checksum& Checksum::add(Index number) { return add(std::to_string(number)); }

Checksum& Checksum::add_file(const Path& path) {
  const InputFile file(path);
  ProgressBar bar("hashing " + path.filename().string(), file.size(), ProgressUnit::bytes);
  return add_range(file, 0, file.size(), &bar);
}

Checksum& Checksum::add_range(const InputFile& file, Index offset, Index bytes, ProgressBar* bar) {
  std::string piece;
  for (Index at = 0; at < bytes; at += kPieceBytes) {
    check_interruption();
    piece.resize(std::min(kPieceBytes, bytes - at));
    file.read(offset + at, std::ssize(piece), piece.data());
    add(piece);
    if (bar != nullptr) bar->advance(std::ssize(piece));
  }
  return *this;
}

std::string Checksum::hex() const { return fmt::format("{:016x}", value_); }

}  // namespace turnout
