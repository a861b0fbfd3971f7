#pragma once

#include "backend/cuda/simt.h"

// Matrices as kernels see them. launch.h makes these from tensors.

namespace turnout::cuda {

/// A pack is the widest access, 16 bytes, which holds eight bf16.
constexpr Index kPackBytes = 16;
constexpr int kPackElements = 8;

struct alignas(kPackBytes) Words {
  std::uint32_t at[4];
};

/// Eight neighbouring elements, in f32.
struct Pack {
  float values[kPackElements];

  TURNOUT_DEVICE float& operator[](int i) { return values[i]; }
  TURNOUT_DEVICE float operator[](int i) const { return values[i]; }
};

/// An f32 or bf16 matrix with contiguous rows, of any width and alignment. Where rows are aligned,
/// a pack takes 16-byte accesses; elsewhere, and at the end of a row, one for each element.
struct Rows {
  char* data = nullptr;  // Null means that the matrix is absent.
  Index stride = 0, width = 0;
  bool is_bf16 = false, is_aligned = false;

  TURNOUT_DEVICE char* address(Index row, Index column) const {
    return data + ((row * stride + column) << (is_bf16 ? 1 : 2));
  }

  TURNOUT_DEVICE float get(Index row, Index column) const {
    const char* at = address(row, column);
    return is_bf16 ? simt::widen_low(simt::load<std::uint16_t>(at)) : simt::load<float>(at);
  }

  TURNOUT_DEVICE void set(Index row, Index column, float value) const {
    char* at = address(row, column);
    is_bf16 ? simt::store(at, static_cast<std::uint16_t>(simt::round_pair(value, 0)))
            : simt::store(at, value);
  }

  /// Loads a pack at `column`, which is a multiple of 8. Elements past the width are 0.
  TURNOUT_DEVICE Pack load(Index row, Index column) const {
    Pack pack;
    if (!is_whole(column)) {
      TURNOUT_UNROLL
      for (int i = 0; i < kPackElements; ++i)
        pack[i] = column + i < width ? get(row, column + i) : 0;
      return pack;
    }
    const auto first = simt::load<Words>(address(row, column));
    if (is_bf16) {
      TURNOUT_UNROLL
      for (int i = 0; i < 4; ++i) {
        pack[2 * i] = simt::widen_low(first.at[i]);
        pack[2 * i + 1] = simt::widen_high(first.at[i]);
      }
      return pack;
    }
    const auto second = simt::load<Words>(address(row, column) + kPackBytes);
    TURNOUT_UNROLL
    for (int i = 0; i < 4; ++i) {
      pack[i] = simt::float_from(first.at[i]);
      pack[4 + i] = simt::float_from(second.at[i]);
    }
    return pack;
  }

  /// Stores a pack, leaving out the elements past the width.
  TURNOUT_DEVICE void store(Index row, Index column, const Pack& pack) const {
    if (!is_whole(column)) {
      TURNOUT_UNROLL
      for (int i = 0; i < kPackElements; ++i) {
        if (column + i < width) set(row, column + i, pack[i]);
      }
      return;
    }
    Words first, second;
    TURNOUT_UNROLL
    for (int i = 0; i < 4; ++i) {
      first.at[i] =
          is_bf16 ? simt::round_pair(pack[2 * i], pack[2 * i + 1]) : simt::bits_of(pack[i]);
      second.at[i] = simt::bits_of(pack[4 + i]);
    }
    simt::store(address(row, column), first);
    if (!is_bf16) simt::store(address(row, column) + kPackBytes, second);
  }

  /// Stores the pack, or its sum with what is there.
  TURNOUT_DEVICE void write(Index row, Index column, Pack pack, bool accumulates) const {
    if (accumulates) {
      const Pack before = load(row, column);
      TURNOUT_UNROLL
      for (int i = 0; i < kPackElements; ++i) pack[i] += before[i];
    }
    store(row, column, pack);
  }

  TURNOUT_DEVICE bool is_whole(Index column) const {
    return is_aligned && column + kPackElements <= width;
  }
};

/// One word of pinned memory, in which kernels report a bad index or offset. It holds both the kind
/// and the value, so that two threads cannot leave half of a report each. A kernel that raises it
/// does not dereference the bad value.
struct ErrorFlag {
  enum Kind : std::uint8_t { kNone, kExpert, kOffsets, kRow, kCount, kKinds = 8 };

  volatile Index* word = nullptr;

  TURNOUT_DEVICE void raise(Kind kind, Index value) const {
    *word = static_cast<Index>(static_cast<std::uint64_t>(value) * kKinds + kind);
  }
};

constexpr int kForEachThreads = 256;

/// The kernel that runs `step(i)` for each i below `count`, with no cooperation between threads.
template <class Step>
struct ForEach {
  static constexpr int kThreads = kForEachThreads;

  Step step;
  Index count;

  TURNOUT_DEVICE void operator()() const {
    const Index all = Index{simt::blocks_x()} * kThreads;
    for (Index i = Index{simt::block_x()} * kThreads + simt::thread(); i < count; i += all) step(i);
  }
};

}  // namespace turnout::cuda
