#pragma once

#include <string>
#include <vector>

namespace turnout::cuda::device {

/// One of NVIDIA's libraries, loaded for good. None is linked, so that a process has one copy of
/// each, and so that PyTorch's wheels will do where there is no toolkit.
class SharedLibrary {
 public:
  /// Takes the copy that is already loaded, or else the first in a wheel, the system or a toolkit.
  /// `wheel_folders` are relative to site-packages.
  SharedLibrary(const std::string& soname, const std::vector<std::string>& wheel_folders);

  template <class Function>
  Function* find(const char* name) {
    return reinterpret_cast<Function*>(address_of(name));
  }

  const std::string& path() const { return path_; }
  /// Empty if the library and every symbol asked for so far were found.
  const std::string& failure() const { return failure_; }

 private:
  void* address_of(const char* name);

  void* handle_ = nullptr;
  std::string path_, failure_;
};

/// A loaded library's path with symbolic links resolved, or empty if it is not loaded.
std::string path_of_loaded(const std::string& soname);

}  // namespace turnout::cuda::device
