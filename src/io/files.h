#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "core/integers.h"

// Reading and writing files. Failing to read is an InputError; failing to write is a
// std::system_error. Both name the file.

namespace turnout {

using Path = std::filesystem::path;

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();
  int number() const { return number_; }

 private:
  int number_;
};

class InputFile {
 public:
  explicit InputFile(Path path);

  const Path& path() const { return path_; }
  Index size() const { return size_; }
  void read(Index offset, Index bytes, void* target) const;
  /// As much of the range as lies within the file.
  std::string read_up_to(Index offset, Index bytes) const;

 private:
  friend class MappedFile;
  Path path_;
  Descriptor descriptor_;
  Index size_ = 0;
};

/// Refuses a file larger than `most_bytes`.
std::string read_file(const Path& path, Index most_bytes);

/// A whole file in memory: copied if it is small, and else mapped.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }

 private:
  std::string copy_;
  std::string_view bytes_;
};

class OutputFile {
 public:
  enum class Mode : std::uint8_t { replace, append };

  explicit OutputFile(Path path, Mode mode = Mode::replace);

  void write(std::string_view bytes);
  void truncate(Index bytes);
  /// Returns once what was written is on the disk.
  void sync();

  enum class Lock : std::uint8_t { taken, held_by_another, unsupported };
  /// The system drops the lock when the process ends, however it ends.
  Lock try_lock();

 private:
  Path path_;
  Descriptor descriptor_;
};

/// Writes and syncs.
void write_file(const Path& path, std::string_view bytes);
/// Makes the folder's own list of names durable.
void sync_folder(const Path& folder);

}  // namespace turnout
