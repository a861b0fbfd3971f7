#include "emulator/allocations.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace turnout::emulator {
namespace {

// A page with no rights follows each block, for kernels that run off its end.
constexpr Index kPage = Index{64} << 10;
constexpr Index kMostPoisoned = Index{8} << 20;

Index span_of(Index bytes) { return round_up(bytes, kPage); }

}  // namespace

Allocations::Allocations(bool protects) : protects_(protects) {}

Allocations::~Allocations() {
  while (!blocks_.empty()) release(blocks_.begin()->first);
}

void* Allocations::allocate(cuda::MemoryKind kind, int device, Index bytes) {
  void* data = mmap(nullptr, span_of(bytes) + kPage, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  mprotect(data, span_of(bytes), PROT_READ | PROT_WRITE);
  const bool is_device = kind == cuda::MemoryKind::device;
  if (is_device) std::memset(data, 0xff, std::min(bytes, kMostPoisoned));
  if (is_device && protects_) mprotect(data, span_of(bytes), PROT_NONE);
  blocks_.emplace(static_cast<char*>(data), Block{bytes, kind, device});
  return data;
}

void Allocations::release(void* data) {
  const auto found = blocks_.find(static_cast<char*>(data));
  munmap(data, span_of(found->second.bytes) + kPage);
  blocks_.erase(found);
}

bool Allocations::holds(const void* data, Index bytes) const {
  const auto* first = static_cast<const char*>(data);
  auto after = blocks_.upper_bound(first);
  if (after == blocks_.begin()) return false;
  const auto& [start, block] = *--after;
  return first + bytes <= start + block.bytes;
}

Index Allocations::used_on(int device) const {
  Index bytes = 0;
  for (const auto& [start, block] : blocks_) {
    if (block.kind == cuda::MemoryKind::device && block.device == device) bytes += block.bytes;
  }
  return bytes;
}

void Allocations::open(int device) {
  if (protects_ && open_.insert(device).second) protect(device, PROT_READ | PROT_WRITE);
}

void Allocations::close() {
  for (const int device : open_) protect(device, PROT_NONE);
  open_.clear();
}

void Allocations::protect(int device, int rights) const {
  for (const auto& [start, block] : blocks_) {
    if (block.kind != cuda::MemoryKind::device || block.device != device) continue;
    mprotect(start, span_of(block.bytes), rights);
  }
}

}  // namespace turnout::emulator
