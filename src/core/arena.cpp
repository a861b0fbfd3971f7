#include "core/arena.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace turnout {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kSmallestBlock = Index{32} << 20;

// Each buffer is followed by a gap. It keeps buffers whose sizes are powers of two from sharing
// cache sets, and gives AddressSanitizer somewhere to catch an overrun.
Index footprint(Index bytes) { return round_up(bytes, kCacheLine) + 5 * kCacheLine; }

void fence([[maybe_unused]] std::byte* data, [[maybe_unused]] Index bytes) {
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(data, footprint(bytes));
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
#endif
}

}  // namespace

Tensor Arena::allocate(std::string_view name, DType dtype, const Shape& shape) {
  const Index bytes = shape.elements() * size_of(dtype);
  std::byte* data = nullptr;
  if (device_ == Device::cuda) {
    expect(used_ + bytes <= std::ssize(borrowed_));
    data = borrowed_.data() + used_;
  } else if (device_ == Device::cpu) {
    data = place(name, footprint(bytes));
    fence(data, bytes);
    if (poisoned_) {
      std::memset(data, 0xff, bytes);
      to_poison_.emplace_back(used_, std::span(data, bytes));
    }
  }
  if (__builtin_add_overflow(used_, footprint(bytes), &used_)) {
    refuse("{} does not fit in any machine's memory; check the sizes that it comes from", name);
  }
  peak_ = std::max(peak_, used_);
  return {data, dtype, shape, device_};
}

void Arena::release_from(Index mark) {
  for (; !to_poison_.empty() && to_poison_.back().first >= mark; to_poison_.pop_back()) {
    std::ranges::fill(to_poison_.back().second, std::byte{0xff});
  }
  used_ = mark;
}

void Arena::reserve(Index bytes) {
  expect(used_ == 0);
  if (device_ == Device::none || bytes == 0) return;
  blocks_.clear();
  blocks_.push_back({0, PageBlock("planned buffers", bytes)});
}

std::byte* Arena::place(std::string_view name, Index bytes) {
  Index end = 0;
  for (const Block& block : blocks_) {
    end = block.first + block.pages.bytes();
    const Index start = std::max(used_, block.first);
    if (start + bytes <= end) {
      used_ = start;
      return block.pages.data() + (start - block.first);
    }
  }
  blocks_.push_back({end, PageBlock(name, std::max({bytes, end, kSmallestBlock}))});
  used_ = end;
  return blocks_.back().pages.data();
}

}  // namespace turnout
