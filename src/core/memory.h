#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "core/tensor.h"

namespace turnout {

/// Where an arena gets its blocks: the host's pages, a GPU's memory, or pinned host memory.
class Memory {
 public:
  struct Traits {
    Device device = Device::cpu;
    Index alignment = 64;  // Every buffer starts on a multiple of this many bytes.
    /// Whether pages cost nothing until they are written, so that reserving too much is free.
    bool overcommits = true;
  };

  explicit Memory(const Traits& its_traits) : traits(its_traits) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;

  /// `purpose` names the block if there is no room for it.
  virtual std::shared_ptr<std::byte> allocate(std::string_view purpose, Index bytes) = 0;
  /// Sets every bit, which is NaN or -1 in every type. On a GPU it is queued like a kernel.
  virtual void poison(std::span<std::byte> bytes) = 0;

  const Traits traits;
};

Memory& host_memory();

}  // namespace turnout
