#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/function_ref.h"
#include "core/integers.h"
#include "turnout/error.h"

// Reading and writing files. Failing to read is an InputError; failing to write is a
// std::system_error. Both name the file.

namespace turnout {

using Path = std::filesystem::path;

/// A file is there, but the system did not give it. That says nothing of its contents.
class ReadFailure : public InputError {
 public:
  using InputError::InputError;
};

/// Calls `read` again, a few times, after a ReadFailure: on a network's file system, a stale handle
/// or a timeout passes. It must open its files itself.
void retrying_reads(FunctionRef<void()> read);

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
  const Descriptor& descriptor() const { return descriptor_; }
  /// The time of the last change, in nanoseconds.
  Index modified_at() const { return modified_at_; }
  /// Whether the open file has been written to since it was opened.
  bool has_changed() const;
  void read(Index offset, Index bytes, void* target) const;
  /// As much of the range as lies within the file.
  std::string read_up_to(Index offset, Index bytes) const;

 private:
  Path path_;
  Descriptor descriptor_;
  Index size_ = 0, modified_at_ = 0;
};

/// Whether it can only mean an entry of the folder that it is joined to, on any system. A name
/// that a file gives must pass this.
bool is_file_name(std::string_view name);

void require_size_within(Index most_bytes, Index bytes, const Path& source);
/// Refuses a file larger than `most_bytes`.
std::string read_file(const Path& path, Index most_bytes);

class OutputFile {
 public:
  enum class Mode : std::uint8_t { replace, append };

  explicit OutputFile(Path path, Mode mode = Mode::replace);

  void write(std::string_view bytes);
  /// Writes past the page cache, and returns how many bytes that took. Leave the rest to `write`,
  /// since not every file system can do this. The bytes must be whole pages, and so must the file
  /// so far.
  Index write_direct(std::string_view bytes);
  void truncate(Index bytes);
  /// Returns once what was written is on the disk.
  void sync();

  const Descriptor& descriptor() const { return descriptor_; }

 private:
  Path path_;
  Descriptor descriptor_;
};

Descriptor open_folder(const Path& folder);

enum class Lock : std::uint8_t { taken, held_by_another, unsupported };
/// The system drops the lock when the descriptor closes, however the process ends.
Lock try_lock(const Descriptor& descriptor);
/// Returns at once where there are no locks. It can be interrupted.
Lock wait_for_lock(const Descriptor& descriptor);

/// Whether a file of this absolute path could be made or replaced.
bool can_be_written(const Path& path);
/// Writes and syncs.
void write_file(const Path& path, std::string_view bytes);
/// Makes the folder's own list of names durable.
void sync_folder(const Path& folder);

}  // namespace turnout
