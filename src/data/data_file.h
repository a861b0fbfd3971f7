#pragma once

#include <cstring>
#include <memory>

#include "core/system.h"
#include "io/files.h"

namespace turnout {

/// A file that a run reads for as long as it lasts. A large one is memory-mapped. None is held
/// open, because a corpus may have more files than a process may open.
class DataFile {
 public:
  explicit DataFile(const Path& path);

  const Path& path() const { return path_; }
  Index size() const { return size_; }
  /// Reads the whole file now, so that later changes to it do not matter.
  void keep_in_memory() {
    if (!copy_) copy_ = std::make_shared<std::string>(read(0, size_));
  }
  /// As much of the range as lies within the file. Refuses a file that has changed.
  std::string read(Index offset, Index bytes) const;

 private:
  Path path_, absolute_path_;
  Index size_ = 0, modified_at_ = 0;
  std::shared_ptr<const FileMapping> mapping_;
  std::shared_ptr<const std::string> copy_;
};

/// Element `index` of an array that need not be aligned.
template <class Integer>
Integer integer_at(std::string_view bytes, Index index) {
  Integer value = 0;
  std::memcpy(&value, bytes.data() + index * sizeof value, sizeof value);
  return value;
}

}  // namespace turnout
