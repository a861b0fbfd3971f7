#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "core/integers.h"

// Every call that only Linux has is behind this header, or numa.h.

namespace turnout {

/// Fresh address space, on huge pages where the system allows.
class PageBlock {
 public:
  /// `purpose` names the block if the system refuses it.
  PageBlock(std::string_view purpose, Index bytes);

  std::byte* data() const { return pages_.get(); }
  Index bytes() const { return pages_.get_deleter().bytes; }

 private:
  struct Unmap {
    Index bytes;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Unmap> pages_;
};

/// A whole file, mapped for reading.
class FileMapping {
 public:
  FileMapping(int descriptor, Index bytes);
  FileMapping(const FileMapping&) = delete;
  FileMapping& operator=(const FileMapping&) = delete;
  ~FileMapping();

  /// Copies a range of the file, and drops its pages from memory again. Returns false if the file
  /// is not mapped or the pages cannot be read, where touching them would kill the process.
  bool copy(Index offset, Index bytes, void* target) const;
  /// Reads a range into memory for all workers, and returns where it is, or null in those cases.
  const std::byte* populate(Index offset, Index bytes) const;

 private:
  bool read_pages(Index offset, Index bytes) const;

  std::byte* data_;
  Index bytes_;
};

/// Asks for huge pages within memory that another allocator gave, before it is first written.
void prefer_huge_pages(void* data, Index bytes);

/// Looks a symbol up in a library that is already loaded, or in its dependencies. Null if absent.
void* find_loaded_symbol(const char* library, const char* name);

/// Loads a library for good, and lets later ones see its symbols. Throws if that fails.
void* load_symbol(const std::filesystem::path& library, const char* name);
/// The folder of the program or shared library that this code is linked into.
std::filesystem::path own_folder();
/// Finds one of turnout's shared libraries in `own_folder()`, in its ../lib, or in the Python
/// package that pip installed with the program. Empty if the library was not built.
std::filesystem::path find_own_module(std::string_view file_name);

/// Like std::atexit, but the handler gets the exit status.
void call_at_exit(void (*handler)(int status, void* unused));

/// `cores`, or the cgroup's quota if that is lower.
int within_core_quota(int cores);
/// The machine's memory, or the cgroup's limit if that is lower.
Index usable_memory_bytes();
Index peak_resident_bytes();

std::string host_name();
/// Whether NVIDIA's kernel module shows a GPU, whatever libraries there are.
bool has_nvidia_device();
/// Whether this is AArch64 with the bf16, f16, dot product and AES instructions.
bool has_arm_bf16();
/// Asks Linux to let this process use Intel's AMX. False if it will not, or there is none for bf16.
bool request_amx();

/// Swaps two paths in one step. Returns false, having done nothing, if the file system cannot.
bool exchange_paths(const std::filesystem::path& first, const std::filesystem::path& second);

}  // namespace turnout
