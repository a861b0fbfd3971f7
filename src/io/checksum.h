#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/progress.h"
#include "io/files.h"

namespace turnout {

/// A chain of 64-bit XXH3 hashes: each added piece is hashed with the previous result as its seed.
/// It finds damage and mix-ups, not tampering. Stored runs depend on its values.
class Checksum {
 public:
  static constexpr Index kPieceBytes = Index{1} << 20;

  Checksum& add(std::string_view bytes);
  Checksum& add(Index number);
  /// These two go in pieces of that size, and can be interrupted. The first shows its own progress,
  /// and the second advances `bar`.
  Checksum& add_file(const Path& path);
  Checksum& add_range(const InputFile& file, Index offset, Index bytes, ProgressBar* bar = nullptr);
  std::uint64_t value() const { return value_; }
  std::string hex() const;

 private:
  std::uint64_t value_ = 0;
};

}  // namespace turnout
