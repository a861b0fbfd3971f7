#include "io/plain_text.h"

#include "core/error.h"

namespace turnout {

void require_plain_text(std::string_view bytes, const Path& source, Index offset) {
  // Models and data sets are cloned with Git, and such a pointer would pass for text.
  require(offset > 0 || !bytes.starts_with("version https://git-lfs"),
          "{}: this is a Git LFS pointer; run 'git lfs pull'", source.string());
  const std::size_t zero = bytes.find('\0');
  require(zero == std::string_view::npos,
          "{}: byte {} is zero, so this is binary, compressed, UTF-16 or damaged; it must be UTF-8 "
          "text",
          source.string(), offset + zero);
}

}  // namespace turnout
