#include "core/arena.h"

#include <algorithm>

#include "core/error.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace turnout {
namespace {

constexpr Index kSmallestBlock = Index{32} << 20;

// Has AddressSanitizer report any access to the gap after a buffer in host memory.
void fence([[maybe_unused]] std::byte* data, [[maybe_unused]] Index bytes,
           [[maybe_unused]] Index footprint) {
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(data, footprint);
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
#endif
}

}  // namespace

// Each buffer is followed by a gap. It keeps buffers whose sizes are powers of two from sharing
// cache sets, and gives AddressSanitizer somewhere to catch an overrun.
Index Arena::footprint(Index bytes) const {
  constexpr Index kGap = 5 * 64;
  return round_up(bytes + kGap, memory_->traits.alignment);
}

Tensor Arena::allocate(std::string_view name, DType dtype, const Shape& shape) {
  const Index bytes = shape.elements() * size_of(dtype);
  std::byte* data = nullptr;
  if (mode_ == Mode::real) {
    data = place(name, footprint(bytes));
    if (memory_ == &host_memory()) fence(data, bytes, footprint(bytes));
    if (poisoned_) {
      memory_->poison({data, static_cast<std::size_t>(bytes)});
      to_poison_.emplace_back(used_, std::span(data, bytes));
    }
  }
  if (__builtin_add_overflow(used_, footprint(bytes), &used_)) {
    refuse("{} does not fit in any machine's memory; check the sizes that it comes from", name);
  }
  peak_ = std::max(peak_, used_);
  return {data, dtype, shape, memory_->traits.device};
}

void Arena::release_from(Index mark) {
  for (; !to_poison_.empty() && to_poison_.back().first >= mark; to_poison_.pop_back()) {
    memory_->poison(to_poison_.back().second);
  }
  used_ = mark;
}

void Arena::reserve(Index bytes) {
  expect(used_ == 0);
  if (mode_ == Mode::dry_run || bytes == 0) return;
  blocks_.clear();
  blocks_.push_back({0, bytes, memory_->allocate("planned buffers", bytes)});
}

void Arena::borrow(void* data, Index bytes) {
  expect(used_ == 0);
  blocks_ = {{0, bytes, {std::shared_ptr<void>(), static_cast<std::byte*>(data)}}};
}

bool Arena::has_room_for(Index bytes) const {
  return !blocks_.empty() &&
         used_ + footprint(bytes) <= blocks_.back().first + blocks_.back().bytes;
}

std::byte* Arena::place(std::string_view name, Index bytes) {
  Index end = 0;
  for (const Block& block : blocks_) {
    end = block.first + block.bytes;
    const Index start = std::max(used_, block.first);
    if (start + bytes <= end) {
      used_ = start;
      return block.data.get() + (start - block.first);
    }
  }
  const Index size = std::max({bytes, memory_->traits.overcommits ? end : 0, kSmallestBlock});
  blocks_.push_back({end, size, memory_->allocate(name, size)});
  used_ = end;
  return blocks_.back().data.get();
}

}  // namespace turnout
