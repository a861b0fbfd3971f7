#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "core/dtype.h"

namespace turnout::cpu {

/// Memory that will be needed soon. The micro-kernel prefetches a little of it between its
/// multiply-adds, so reading overlaps with arithmetic. What it does not get to is only slower.
class Prefetcher {
 public:
  /// `count` ranges of `bytes` each. Range i starts at start + stride · i, or with `picks` at start
  /// + stride · picks[i].
  struct Runs {
    std::uintptr_t start = 0;
    const Index* picks = nullptr;
    Index stride = 0, bytes = 0, count = 0;

    void skip(Index runs) {
      count -= runs;
      if (picks != nullptr) {
        picks += runs;
      } else {
        start += runs * stride;
      }
    }
  };

  Prefetcher() = default;
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  void clear() {
    current_ = end_ = runs_.data();
    at_ = stop_ = 0;
  }
  void add(const Runs& runs) {
    if (runs.count > 0 && end_ != runs_.data() + runs_.size()) *end_++ = runs;
  }

  /// Prefetches the next kLines cache lines. Returns false if nothing was left.
  template <int kLines>
  [[gnu::always_inline]] bool prefetch() {
    if (at_ >= stop_ && !begin_run()) return false;
    for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(std::bit_cast<const void*>(at_ + line * kLine));
    }
    at_ += kLines * kLine;
    return true;
  }

  [[gnu::always_inline]] void prefetch_to_second_level(Index lines) {
    while (lines > 0 && (at_ < stop_ || begin_run())) {
      std::uintptr_t at = at_;
      for (; lines > 0 && at < stop_; --lines, at += kLine)
        __builtin_prefetch(std::bit_cast<const void*>(at), 0, 2);
      at_ = at;
    }
  }

  /// About how many cache lines are left.
  Index lines() const {
    Index lines = 0;
    for (const Runs* runs = current_; runs != end_; ++runs)
      lines += runs->count * ceil_div(static_cast<Index>(runs->start % kLine) + runs->bytes, kLine);
    return lines;
  }

 private:
  static constexpr std::uintptr_t kLine = 64;

  [[gnu::always_inline]] bool begin_run() {
    if (current_ == end_) return false;
    Runs& runs = *current_;
    const std::uintptr_t start =
        runs.start + (runs.picks != nullptr ? *runs.picks * runs.stride : 0);
    stop_ = start + runs.bytes;
    at_ = start / kLine * kLine;
    runs.skip(1);
    if (runs.count == 0) ++current_;
    return true;
  }

  std::array<Runs, 12> runs_;
  Runs *current_ = runs_.data(), *end_ = current_;
  std::uintptr_t at_ = 0, stop_ = 0;
};

}  // namespace turnout::cpu
