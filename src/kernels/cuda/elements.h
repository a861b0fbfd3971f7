#pragma once

#include <cstdint>

#include "core/dtype.h"

// What the bodies of the GPU's kernels are made of. nvcc compiles them for the GPU, and the host's
// compiler for the emulator.

#ifdef __CUDACC__
#define TURNOUT_ANYWHERE __host__ __device__ __forceinline__
#else
#define TURNOUT_ANYWHERE inline
#endif

namespace turnout::cuda {

/// Every access is of 16 bytes: so many bf16.
constexpr Index kPackElements = 8;
constexpr Index kPackBytes = 16;

struct alignas(kPackBytes) Pack {
  std::uint32_t pairs[kPackElements / 2];
};

/// A pack's elements in f32.
struct Widened {
  float values[kPackElements];

  TURNOUT_ANYWHERE float& operator[](int i) { return values[i]; }
  TURNOUT_ANYWHERE float operator[](int i) const { return values[i]; }
};

/// A bf16 matrix whose rows are whole, aligned packs. Null is absent.
struct PackRows {
  Pack* data = nullptr;
  Index stride = 0;

  TURNOUT_ANYWHERE Pack& at(Index row, Index pack) const { return data[row * stride + pack]; }

  TURNOUT_ANYWHERE Widened load(Index row, Index pack) const {
    const Pack packed = at(row, pack);
    Widened wide{};
    for (int i = 0; i < kPackElements; ++i) {
      wide[i] = Bf16{static_cast<std::uint16_t>(packed.pairs[i / 2] >> i % 2 * 16)}.widen();
    }
    return wide;
  }

  TURNOUT_ANYWHERE void store(Index row, Index pack, const Widened& wide) const {
    Pack packed{};
    for (int i = 0; i < kPackElements; ++i)
      packed.pairs[i / 2] |= std::uint32_t{Bf16::round(wide[i]).bits} << i % 2 * 16;
    at(row, pack) = packed;
  }
};

/// One word of host memory that kernels write to. It holds a kind and a value, so that two threads
/// cannot leave half of a report each.
struct FaultFlag {
  enum Kind : std::uint8_t { kNone, kExpert, kOffsets, kRow, kKinds };

  volatile Index* word = nullptr;

  TURNOUT_ANYWHERE void raise(Kind kind, Index value) const {
    *word = static_cast<Index>(static_cast<std::uint64_t>(value) * kKinds + kind);
  }
};

}  // namespace turnout::cuda
