#include "io/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <system_error>
#include <thread>
#include <utility>

#include "core/error.h"
#include "core/interruption.h"

namespace turnout {
namespace {

[[noreturn]] void cannot_read(const Path& path) {
  const int cause = errno;
  const bool is_absent = cause == ENOENT || cause == ENOTDIR;
  const std::string message = fmt::format(
      "{}: cannot read it ({}); {}", path.string(), std::generic_category().message(cause),
      is_absent || cause == EACCES ? "check the path and its permissions"
                                   : "check its file system, and run the command again");
  if (is_absent) throw InputError(message);
  throw ReadFailure(message);
}

Index modification_time(const struct stat& status) {
  return status.st_mtim.tv_sec * Index{1000000000} + status.st_mtim.tv_nsec;
}

[[noreturn]] void cannot_write(const Path& path) {
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(), path.string() + ": cannot write it");
}

}  // namespace

void retrying_reads(FunctionRef<void()> read) {
  for (const int milliseconds : {10, 200, 1000}) {
    try {
      return read();
    } catch (const ReadFailure&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
    }
  }
  read();
}

Descriptor::Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  flock(number_, LOCK_UN);  // Closing would leave a lock with any child that was forked meanwhile.
  close(number_);
}

// O_NONBLOCK, because opening a pipe would wait for its writer.
InputFile::InputFile(Path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (descriptor_.number() < 0 || fstat(descriptor_.number(), &status) != 0) cannot_read(path_);
  require(S_ISREG(status.st_mode), "{}: this is a folder, pipe or device; give a regular file",
          path_.string());
  size_ = status.st_size;
  modified_at_ = modification_time(status);
}

bool InputFile::has_changed() const {
  struct stat status{};
  if (fstat(descriptor_.number(), &status) != 0) cannot_read(path_);
  return status.st_size != size_ || modification_time(status) != modified_at_;
}

void InputFile::read(Index offset, Index bytes, void* target) const {
  for (Index done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_.number(), static_cast<char*>(target) + done, bytes - done, offset + done);
    if (got < 0 && errno != EINTR) cannot_read(path_);
    if (got == 0) refuse("{}: the file is cut short; copy or download it again", path_.string());
    done += std::max<ssize_t>(got, 0);
  }
}

std::string InputFile::read_up_to(Index offset, Index bytes) const {
  std::string text(std::max<Index>(std::min(bytes, size_ - offset), 0), '\0');
  read(offset, std::ssize(text), text.data());
  return text;
}

bool is_file_name(std::string_view name) {
  const auto is_odd = [](unsigned char letter) {
    return letter < ' ' || letter == '/' || letter == '\\' || letter == ':';
  };
  return !name.empty() && name.size() <= NAME_MAX && name != "." && name != ".." &&
         std::ranges::none_of(name, is_odd);
}

void require_size_within(Index most_bytes, Index bytes, const Path& source) {
  require(bytes <= most_bytes,
          "{}: {} bytes is above the limit of {} for this kind of file; is it the right file?",
          source.native(), bytes, most_bytes);
}

std::string read_file(const Path& path, Index most_bytes) {
  const InputFile file(path);
  require_size_within(most_bytes, file.size(), path);
  return file.read_up_to(0, file.size());
}

OutputFile::OutputFile(Path path, Mode mode)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(),
                       O_WRONLY | O_CREAT | O_CLOEXEC | (mode == Mode::append ? O_APPEND : O_TRUNC),
                       0666)) {
  if (descriptor_.number() < 0) cannot_write(path_);
}

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_.number(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) cannot_write(path_);
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

Index OutputFile::write_direct(std::string_view bytes) {
  const int file = descriptor_.number(), flags = fcntl(file, F_GETFL);
  if (fcntl(file, F_SETFL, flags | O_DIRECT) != 0) return 0;
  const ssize_t written = ::write(file, bytes.data(), bytes.size());
  const int cause = errno;
  if (fcntl(file, F_SETFL, flags) != 0) cannot_write(path_);
  errno = cause;
  if (written < 0 && cause != EINVAL && cause != EINTR) cannot_write(path_);
  return std::max<ssize_t>(written, 0);
}

void OutputFile::truncate(Index bytes) {
  if (ftruncate(descriptor_.number(), bytes) != 0) cannot_write(path_);
}

void OutputFile::sync() {
  if (fsync(descriptor_.number()) != 0) cannot_write(path_);
}

Descriptor open_folder(const Path& folder) {
  Descriptor descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (descriptor.number() < 0) cannot_write(folder);
  return descriptor;
}

Lock try_lock(const Descriptor& descriptor) {
  if (flock(descriptor.number(), LOCK_EX | LOCK_NB) == 0) return Lock::taken;
  return errno == EWOULDBLOCK ? Lock::held_by_another : Lock::unsupported;
}

Lock wait_for_lock(const Descriptor& descriptor) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    if (const Lock result = try_lock(descriptor); result != Lock::held_by_another) return result;
    check_interruption();
  }
}

bool can_be_written(const Path& path) {
  std::error_code unknown;
  return !std::filesystem::is_directory(path, unknown) &&
         access((path.parent_path() / ".").c_str(), W_OK) == 0;
}

void write_file(const Path& path, std::string_view bytes) {
  OutputFile file(path);
  file.write(bytes);
  file.sync();
}

void sync_folder(const Path& folder) {
  // EINVAL is how a file system says that it does not sync folders.
  if (fsync(open_folder(folder).number()) != 0 && errno != EINVAL) cannot_write(folder);
}

}  // namespace turnout
