#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "io/files.h"

namespace turnout {

/// A chain of 64-bit XXH3 hashes: each added piece is hashed with the previous result as its seed.
/// It finds damage and mix-ups, not tampering. Stored runs depend on its values.
class Checksum {
 public:
  Checksum& add(std::string_view bytes);
  Checksum& add(Index number);
  /// In pieces of 1 MiB.
  Checksum& add_file(const Path& path);
  std::string hex() const;

 private:
  std::uint64_t value_ = 0;
};

}  // namespace turnout
