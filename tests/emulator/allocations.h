#pragma once

#include <map>
#include <set>

#include "backend/cuda/driver.h"

namespace turnout::emulator {

/// The emulated GPUs' memory, and the host's pinned memory. Unless it is open, the first has no
/// access rights, so the host faults at the very line that touches it.
class Allocations {
 public:
  explicit Allocations(bool protects);
  Allocations(const Allocations&) = delete;
  Allocations& operator=(const Allocations&) = delete;
  ~Allocations();

  /// Device memory starts as NaN, up to a limit that keeps large plans cheap.
  void* allocate(cuda::MemoryKind kind, int device, Index bytes);
  void release(void* data);
  /// Whether the bytes are within one allocation.
  bool holds(const void* data, Index bytes) const;
  Index used_on(int device) const;

  /// Makes a device's memory accessible, while its queued work runs.
  void open(int device);
  void close();

 private:
  struct Block {
    Index bytes;
    cuda::MemoryKind kind;
    int device;
  };

  void protect(int device, int rights) const;

  bool protects_;
  std::set<int> open_;
  std::map<char*, Block, std::less<>> blocks_;
};

}  // namespace turnout::emulator
