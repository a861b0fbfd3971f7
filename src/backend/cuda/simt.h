#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"
#include "core/host_device.h"

// All that a kernel may use of the GPU. nvcc maps these names to intrinsics and PTX, and
// tests/emulator implements them with a fiber for each thread, so both run the same source.
//
// A kernel is a struct of its arguments, with these members:
//   static constexpr int kThreads;      A multiple of 32.
//   static constexpr int kBlocksPerSm;  Optional. It caps the registers.
//   struct Shared { ... };              Optional. Shared memory, which starts undefined.
//   TURNOUT_DEVICE void operator()(Shared&) const;  It has no argument if there is no Shared.
// launch.h starts one, and a .cu file lists it with export.h.
//
// Every lane of a warp must reach a warp operation, and every thread of a block a barrier. There
// are no floating-point atomics, so that results repeat to the bit.

#ifdef __CUDACC__
#define TURNOUT_UNROLL _Pragma("unroll")
#else
#define TURNOUT_UNROLL
#endif

namespace turnout::cuda::simt {

constexpr int kWarp = 32;

#ifdef __CUDACC__

constexpr unsigned kAllLanes = 0xffffffffU;

TURNOUT_DEVICE int thread() {
  const int number = static_cast<int>(threadIdx.x);
  __builtin_assume(number >= 0 && number < 1024);  // Then dividing it takes one shift.
  return number;
}
TURNOUT_DEVICE int block_x() { return static_cast<int>(blockIdx.x); }
TURNOUT_DEVICE int block_y() { return static_cast<int>(blockIdx.y); }
TURNOUT_DEVICE int block_z() { return static_cast<int>(blockIdx.z); }
TURNOUT_DEVICE int blocks_x() { return static_cast<int>(gridDim.x); }
TURNOUT_DEVICE void sync_block() { __syncthreads(); }
TURNOUT_DEVICE void sync_warp() { __syncwarp(); }
TURNOUT_DEVICE std::uint32_t ballot(bool holds) { return __ballot_sync(kAllLanes, holds); }
TURNOUT_DEVICE int popcount(std::uint32_t bits) { return __popc(bits); }

template <class T>
TURNOUT_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(kAllLanes, value, source_lane);
}
template <class T>
TURNOUT_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

TURNOUT_DEVICE int atomic_add(int* target, int value) { return atomicAdd(target, value); }
TURNOUT_DEVICE Index atomic_add(Index* target, Index value) {
  using Wide = unsigned long long;
  return static_cast<Index>(atomicAdd(reinterpret_cast<Wide*>(target), static_cast<Wide>(value)));
}

TURNOUT_DEVICE std::uint32_t bits_of(float value) { return __float_as_uint(value); }
TURNOUT_DEVICE float float_from(std::uint32_t bits) { return __uint_as_float(bits); }

TURNOUT_DEVICE std::uint32_t round_pair(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TURNOUT_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

TURNOUT_DEVICE void require_aligned(const void* /*address*/, int /*bytes*/) {}

TURNOUT_DEVICE void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                        std::uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

TURNOUT_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

TURNOUT_DEVICE void load_matrices(std::uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

TURNOUT_DEVICE void load_matrices_transposed(std::uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

TURNOUT_DEVICE void copy_async(void* shared, const void* global, bool is_present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(is_present ? 16 : 0)
               : "memory");
}

TURNOUT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
TURNOUT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#else

/// threadIdx.x. Blocks have one dimension.
int thread();
int block_x();
int block_y();
int block_z();
int blocks_x();
/// `line` lets the emulator see that all threads are at the same barrier.
void sync_block(int line = __builtin_LINE());
void sync_warp();
std::uint32_t ballot(bool holds);
inline int popcount(std::uint32_t bits) { return std::popcount(bits); }

void shuffle_bytes(const void* value, void* out, int bytes, int source_lane);

/// __shfl_sync, for numbers of 4 or 8 bytes. The lane is taken modulo 32.
template <class T>
T shuffle(T value, int source_lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  T out;
  shuffle_bytes(&value, &out, sizeof(T), source_lane);
  return out;
}
template <class T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, thread() ^ lane_mask);
}

/// atomicAdd, in global or shared memory. Both return the old value.
inline int atomic_add(int* target, int value) { return (*target += value) - value; }
inline Index atomic_add(Index* target, Index value) { return (*target += value) - value; }

inline std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
inline float float_from(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// Two bf16, rounded to nearest even, with `low` at the lower address.
inline std::uint32_t round_pair(float low, float high) {
  return Bf16::round(low).bits | std::uint32_t{Bf16::round(high).bits} << 16;
}

/// 2^x, within 2 ulp on the GPU. Subnormal results are 0.
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

/// The GPU faults on a misaligned access, so the emulator must too.
void require_aligned(const void* address, int bytes);

/// mma.sync.m16n8k16: c [16, 8] += a [16, 16] · b [16, 8], in bf16 with f32 sums. With
/// g = lane / 4 and t = lane % 4, a lane holds
///   a[0] (g, 2t..), a[1] (g + 8, 2t..), a[2] (g, 2t + 8..), a[3] (g + 8, 2t + 8..)
///   b0 (2t.., g), b1 (2t + 8.., g);  c[0..1] (g, 2t..), c[2..3] (g + 8, 2t..)
void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1);

/// ldmatrix.x4: four 8 × 8 matrices of bf16 from shared memory. Lane 8i + r gives the 16 bytes of
/// row r of matrix i, and out[i] gets elements (g, 2t..) of it; transposed, (2t.., g).
void load_matrices(std::uint32_t (&out)[4], const void* row);
void load_matrices_transposed(std::uint32_t (&out)[4], const void* row);

/// cp.async: starts to copy 16 aligned bytes, or zeros if they are not present. The thread sees
/// them after `wait_for_copies`, and other threads after a barrier too.
void copy_async(void* shared, const void* global, bool is_present);
void commit_copies();
void wait_for_copies(int pending);
/// cp.async.wait_group: waits until at most `kPending` committed groups are unfinished.
template <int kPending>
void wait_for_copies() {
  wait_for_copies(kPending);
}

#endif

TURNOUT_DEVICE int lane() { return thread() % kWarp; }
TURNOUT_DEVICE int warp() { return thread() / kWarp; }

/// One access of up to 16 bytes. Every cast of a pointer to a wider type goes through these.
template <class T>
TURNOUT_DEVICE T load(const void* address) {
  static_assert(alignof(T) == sizeof(T));
  require_aligned(address, sizeof(T));
  return *static_cast<const T*>(address);
}
template <class T>
TURNOUT_DEVICE void store(void* address, const T& value) {
  static_assert(alignof(T) == sizeof(T));
  require_aligned(address, sizeof(T));
  *static_cast<T*>(address) = value;
}

TURNOUT_DEVICE float widen_low(std::uint32_t pair) { return float_from(pair << 16); }
TURNOUT_DEVICE float widen_high(std::uint32_t pair) { return float_from(pair & 0xffff0000U); }

}  // namespace turnout::cuda::simt
