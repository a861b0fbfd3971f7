#include "core/system.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <link.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/cgroups.h"
#include "core/numa.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace turnout {
namespace {

std::string status_field(std::string_view key) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return "";
}

}  // namespace

PageBlock::PageBlock(std::string_view purpose, Index bytes) : pages_(nullptr, Unmap{bytes}) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    throw std::runtime_error(
        fmt::format("out of memory: the system refused {} bytes for {}", bytes, purpose));
  }
  madvise(data, bytes, MADV_HUGEPAGE);
  pages_.reset(static_cast<std::byte*>(data));
}

void PageBlock::Unmap::operator()(std::byte* data) const {
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
#endif
  munmap(data, bytes);
}

FileMapping::FileMapping(int descriptor, Index bytes)
    : data_(static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor, 0))),
      bytes_(bytes) {}

FileMapping::~FileMapping() {
  if (data_ != MAP_FAILED) munmap(data_, bytes_);
}

bool FileMapping::read_pages(Index offset, Index bytes) const {
  // MADV_POPULATE_READ, from Linux 5.14, which older headers lack.
  constexpr int kPopulateRead = 22;
  const Index into_page = offset % sysconf(_SC_PAGESIZE);
  return data_ != MAP_FAILED &&
         madvise(data_ + offset - into_page, bytes + into_page, kPopulateRead) == 0;
}

const std::byte* FileMapping::populate(Index offset, Index bytes) const {
  const InterleavedReads interleaved;
  return read_pages(offset, bytes) ? data_ + offset : nullptr;
}

bool FileMapping::copy(Index offset, Index bytes, void* target) const {
  // The system maps a whole aligned run of pages when one is touched.
  constexpr Index kRun = Index{2} << 20;
  if (!read_pages(offset, bytes)) return false;
  std::memcpy(target, data_ + offset, bytes);
  const Index first = std::max<Index>(offset / kRun - 1, 0) * kRun;
  madvise(data_ + first, std::min(offset + bytes + kRun, bytes_) - first, MADV_DONTNEED);
  return true;
}

void prefer_huge_pages(void* data, Index bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  auto space = static_cast<std::size_t>(bytes);
  if (std::align(kHugePage, kHugePage, data, space) == nullptr) return;
  madvise(data, space / kHugePage * kHugePage, MADV_HUGEPAGE);
}

// The handle stays open, which keeps the symbol valid.
void* find_loaded_symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle == nullptr ? nullptr : dlsym(handle, name);
}

void* load_symbol(const std::filesystem::path& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* symbol = handle == nullptr ? nullptr : dlsym(handle, name);
  if (symbol != nullptr) return symbol;
  throw std::runtime_error(fmt::format("cannot load {}: {}", library.string(), dlerror()));
}

std::filesystem::path own_folder() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_folder), &symbol, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool is_program = object == nullptr || *object->l_name == '\0';
  // Once the program's file has been replaced, the link names one that does not exist, but in the
  // right folder.
  std::error_code no_proc;
  return (is_program ? std::filesystem::read_symlink("/proc/self/exe", no_proc)
                     : std::filesystem::weakly_canonical(object->l_name))
      .parent_path();
}

std::filesystem::path find_own_module(std::string_view file_name) {
  const std::filesystem::path own = own_folder();
  std::vector folders{own, own / "../lib", own / "../lib64", own / "../turnout"};
  for (const char* libraries : {"../lib", "../lib64"}) {
    std::error_code absent;
    for (const auto& entry : std::filesystem::directory_iterator(own / libraries, absent)) {
      if (!entry.path().filename().string().starts_with("python3")) continue;
      folders.push_back(entry.path() / "site-packages/turnout");
      folders.push_back(entry.path() / "dist-packages/turnout");
    }
  }
  for (const auto& folder : folders) {
    if (std::error_code ignored; exists(folder / file_name, ignored)) return folder / file_name;
  }
  return {};
}

void call_at_exit(void (*handler)(int status, void* unused)) { on_exit(handler, nullptr); }

// A SLURM that is set up without cgroups or binding leaves it to a job to keep to its cores.
int within_core_quota(int cores) {
  if (const char* text = std::getenv("SLURM_CPUS_ON_NODE")) {
    if (const Index allotted = std::strtoll(text, nullptr, 10); allotted > 0)
      cores = static_cast<int>(std::min<Index>(cores, allotted));
  }
  return static_cast<int>(std::min<Index>(cores, CgroupLimits::read().cores));
}

Index usable_memory_bytes() {
  return std::min<Index>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
                         CgroupLimits::read().memory_bytes);
}

// getrusage would report the parent's peak if that was higher when it started this program.
Index peak_resident_bytes() {
  return std::strtoll(status_field("VmHWM:").c_str(), nullptr, 10) * 1024;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool has_nvidia_device() { return access("/dev/nvidiactl", F_OK) == 0; }

bool has_arm_bf16() {
#ifdef __aarch64__
  // These are HWCAP bits, written as numbers because older headers lack their names.
  constexpr unsigned long kAesHalfDot = 1UL << 3 | 1UL << 10 | 1UL << 20, kBf16 = 1UL << 14;
  return (getauxval(AT_HWCAP) & kAesHalfDot) == kAesHalfDot && (getauxval(AT_HWCAP2) & kBf16) != 0;
#else
  return false;
#endif
}

bool request_amx() {
#ifdef __x86_64__
  // These are CPUID bits and arch_prctl codes, written as numbers because older headers lack them.
  constexpr unsigned kBf16Tiles = 1U << 22 | 1U << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kBf16Tiles) == kBf16Tiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool exchange_paths(const std::filesystem::path& first, const std::filesystem::path& second) {
  constexpr unsigned kRenameExchange = 2;
  return syscall(SYS_renameat2, AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(),
                 kRenameExchange) == 0;
}

}  // namespace turnout
