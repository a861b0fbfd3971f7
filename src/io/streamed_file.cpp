#include "io/streamed_file.h"

#include <algorithm>
#include <utility>

namespace turnout {

StreamedFile::StreamedFile(const Path& path, PageCache cache)
    : file_(path), cache_(cache), buffer_("a file's buffer", 2 * Checksum::kPieceBytes) {}

void StreamedFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const Index count = std::min(std::ssize(bytes), buffer_.bytes() - buffered_);
    std::copy_n(bytes.begin(), count, reinterpret_cast<char*>(buffer_.data()) + buffered_);
    bytes.remove_prefix(count);
    buffered_ += count;
    if (buffered_ < buffer_.bytes()) continue;
    const std::string_view full = take_buffered();
    file_.write(full.substr(cache_ == PageCache::bypassed ? file_.write_direct(full) : 0));
  }
}

std::string StreamedFile::finish() {
  file_.write(take_buffered());
  file_.sync();
  return checksum_.hex();
}

std::string_view StreamedFile::take_buffered() {
  const std::string_view bytes(reinterpret_cast<const char*>(buffer_.data()),
                               std::exchange(buffered_, 0));
  for (std::size_t at = 0; at < bytes.size(); at += Checksum::kPieceBytes)
    checksum_.add(bytes.substr(at, Checksum::kPieceBytes));
  return bytes;
}

}  // namespace turnout
