#include "backend/cuda/device/shared_library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <sstream>

namespace turnout::cuda::device {
namespace {

using Path = std::filesystem::path;
using Paths = std::vector<Path>;

Paths split(const std::string& text, char separator) {
  Paths paths;
  std::istringstream parts(text);
  for (std::string part; std::getline(parts, part, separator);) {
    // A relative path would load code from whatever folder we happen to run in.
    if (part.starts_with('/')) paths.emplace_back(part);
  }
  return paths;
}

Paths named_by(const char* variable) {
  const char* value = std::getenv(variable);
  return split(value != nullptr ? value : "", ':');
}

bool is_there(const Path& path) {
  std::error_code ignored;
  return exists(path, ignored);
}

void add_site_packages(const Path& prefix, Paths& folders) {
  glob_t found{};
  if (glob((prefix / "lib*/python3*/*-packages").c_str(), 0, nullptr, &found) == 0) {
    folders.insert(folders.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
}

Paths likely_site_packages() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&likely_site_packages), &self);
  // From a wheel we are in site-packages/turnout, and else in a prefix's bin or lib.
  const Path above = Path(self.dli_fname).parent_path() / "..";
  Paths folders{above};
  add_site_packages(above, folders);
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    for (const Path& prefix : named_by(variable)) add_site_packages(prefix, folders);
  }
  for (const Path& folder : named_by("PATH")) {
    if (is_there(folder / "python3")) add_site_packages(folder / "..", folders);
  }
  return folders;
}

// Asks python3 for its sys.path, in case it is a wrapper, as pyenv's is, or has user packages.
Paths site_packages_of_python() {
  std::string listing;
  if (FILE* pipe = popen("python3 -c 'import sys; print(*sys.path, sep=\":\", end=\"\")' "
                         "</dev/null 2>/dev/null",
                         "r")) {
    for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) listing += static_cast<char>(letter);
    pclose(pipe);
  }
  return split(listing, ':');
}

Paths toolkits() {
  Paths folders = named_by("CUDA_HOME");
  for (const Path& prefix : named_by("CONDA_PREFIX")) folders.push_back(prefix);
  folders.insert(folders.end(), {TURNOUT_TOOLKIT, "/usr/local/cuda"});
  return folders;
}

std::string path_of(void* handle) {
  link_map* object = nullptr;
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, &object) != 0) return {};
  std::error_code ignored;
  return std::filesystem::canonical(object->l_name, ignored);
}

}  // namespace

SharedLibrary::SharedLibrary(const std::string& soname,
                             const std::vector<std::string>& wheel_folders) {
  std::string broken;
  const auto open_in = [&](const Paths& roots, const std::vector<std::string>& folders) -> void* {
    for (const Path& root : roots) {
      for (const std::string& folder : folders) {
        const Path file = root / folder / soname;
        if (!is_there(file)) continue;
        if (void* handle = dlopen(file.c_str(), RTLD_NOW)) return handle;
        broken = std::string(" (") + dlerror() + ")";
      }
    }
    return nullptr;
  };
  handle_ = dlopen(soname.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (handle_ == nullptr) handle_ = open_in(likely_site_packages(), wheel_folders);
  if (handle_ == nullptr) handle_ = dlopen(soname.c_str(), RTLD_NOW);
  if (handle_ == nullptr) handle_ = open_in(toolkits(), {"lib64", "lib"});
  if (handle_ == nullptr) handle_ = open_in(site_packages_of_python(), wheel_folders);
  path_ = path_of(handle_);
  if (handle_ != nullptr) return;
  failure_ = soname + " was not found" + broken +
             "; activate an environment that has PyTorch for CUDA, or add its folder to "
             "LD_LIBRARY_PATH";
}

void* SharedLibrary::address_of(const char* name) {
  void* address = handle_ != nullptr ? dlsym(handle_, name) : nullptr;
  if (address == nullptr && failure_.empty()) failure_ = path_ + " has no " + name + "; upgrade it";
  return address;
}

std::string path_of_loaded(const std::string& soname) {
  return path_of(dlopen(soname.c_str(), RTLD_NOW | RTLD_NOLOAD));
}

}  // namespace turnout::cuda::device
