#pragma once

#include "core/system.h"
#include "io/checksum.h"

namespace turnout {

/// Whether written bytes pass through the system's page cache. Bypassing it takes a fraction of the
/// processor's time and evicts nothing, but each write waits for the disk.
enum class PageCache : std::uint8_t { used, bypassed };

/// A large file that is written once, from front to back, and hashed on the way.
class StreamedFile {
 public:
  StreamedFile(const Path& path, PageCache cache);

  void write(std::string_view bytes);
  /// Syncs, and returns what `Checksum::add_file` would give.
  std::string finish();

 private:
  std::string_view take_buffered();

  OutputFile file_;
  PageCache cache_;
  PageBlock buffer_;
  Index buffered_ = 0;
  Checksum checksum_;
};

}  // namespace turnout
