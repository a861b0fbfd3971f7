#pragma once

#include <string_view>
#include <vector>

#include "core/memory.h"

namespace turnout {

/// A dry run has shapes and no memory, and so measures what a real one would need.
enum class Mode : std::uint8_t { real, dry_run };

/// A stack of named buffers. Their contents start undefined.
///
/// In a dry run an arena hands out shapes without memory and records its peak. Reserving that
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

  explicit Arena(Memory& memory = host_memory(), Mode mode = Mode::real)
      : memory_(&memory), mode_(mode) {}

  Tensor allocate(std::string_view name, DType dtype, const Shape& shape);
  void clear() { release_from(0); }
  /// Allocates `bytes` as one block. If more is needed later, the arena grows.
  void reserve(Index bytes);
  /// Like `reserve`, but uses memory that the caller owns.
  void borrow(void* data, Index bytes);
  /// Whether a buffer of `bytes` fits without growing the arena.
  bool has_room_for(Index bytes) const;
  Index peak_bytes() const { return peak_; }
  /// For tests: fills each later buffer with NaN when it is handed out and when it is freed, so
  /// that reading it too early or too late shows.
  void poison() { poisoned_ = true; }

 private:
  struct Block {
    Index first, bytes;  // `first` is the block's byte offset in the stack.
    std::shared_ptr<std::byte> data;
  };

  Index footprint(Index bytes) const;
  std::byte* place(std::string_view name, Index bytes);
  void release_from(Index mark);

  Memory* memory_;
  Mode mode_;
  std::vector<Block> blocks_;
  Index used_ = 0;
  Index peak_ = 0;
  bool poisoned_ = false;
  /// Live buffers, each with its byte offset in the stack.
  std::vector<std::pair<Index, std::span<std::byte>>> to_poison_;
};

}  // namespace turnout
