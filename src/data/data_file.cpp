#include "data/data_file.h"

#include <algorithm>

#include "core/error.h"

namespace turnout {

DataFile::DataFile(const Path& path)
    : path_(path), absolute_path_(std::filesystem::absolute(path)) {
  constexpr Index kSmallestMapped = Index{16} << 20;
  const InputFile file(path);
  size_ = file.size();
  modified_at_ = file.modified_at();
  if (size_ >= kSmallestMapped)
    mapping_ = std::make_shared<FileMapping>(file.descriptor().number(), size_);
}

std::string DataFile::read(Index offset, Index bytes) const {
  offset = std::min(offset, size_);
  if (copy_) return copy_->substr(offset, bytes);
  std::string part(std::min(bytes, size_ - offset), '\0');
  retrying_reads([&] {
    const InputFile file(absolute_path_);
    require(file.size() == size_ && file.modified_at() == modified_at_,
            "{}: it changed while it was in use; restore it, and run the command again",
            path_.string());
    if (!mapping_ || !mapping_->copy(offset, std::ssize(part), part.data()))
      file.read(offset, std::ssize(part), part.data());
  });
  return part;
}

}  // namespace turnout
