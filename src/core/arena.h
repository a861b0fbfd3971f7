#pragma once

#include <string_view>
#include <vector>

#include "core/system.h"
#include "core/tensor.h"

namespace turnout {

/// A stack of named buffers. Their contents start undefined.
///
/// An arena on `Device::none` hands out shapes without memory and records its peak. Reserving that
/// peak in a real arena lets the same calls run with no further allocation.
class Arena {
 public:
  /// On leaving, frees whatever was allocated since entering.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), mark_(arena.used_) {}
    ~Scope() { arena_.release_from(mark_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Arena& arena_;
    Index mark_;
  };

  explicit Arena(Device device = Device::cpu) : device_(device) {}
  /// In memory that the caller owns, which need not be the host's. It cannot grow.
  Arena(Device device, void* data, Index bytes)
      : device_(device), borrowed_(static_cast<std::byte*>(data), bytes) {}

  Device device() const { return device_; }

  Tensor allocate(std::string_view name, DType dtype, const Shape& shape);
  void clear() { release_from(0); }
  /// Takes address space for `bytes` in one piece. Pages cost nothing until they are written.
  void reserve(Index bytes);
  Index peak_bytes() const { return peak_; }
  /// For tests: fills each later buffer with NaN when it is handed out and when it is freed, so
  /// that reading it too early or too late shows.
  void poison() { poisoned_ = true; }

 private:
  struct Block {
    Index first;  // Position in the stack.
    PageBlock pages;
  };

  std::byte* place(std::string_view name, Index bytes);
  void release_from(Index mark);

  Device device_;
  std::span<std::byte> borrowed_;
  std::vector<Block> blocks_;
  Index used_ = 0;
  Index peak_ = 0;
  bool poisoned_ = false;
  std::vector<std::pair<Index, std::span<std::byte>>> to_poison_;  // With their positions.
};

}  // namespace turnout
