#include "ceiling.h"

#include <omp.h>

#include <algorithm>

namespace turnout::bench {
namespace {

constexpr Index kRounds = 10'000'000;
constexpr int kChains = 14;  // Enough independent sums to hide the latency on every processor.

// Runs the instruction, whose destination is register \r, on each chain in turn.
#define TURNOUT_SPIN(clear, instruction)                                            \
  asm volatile(clear);                                                              \
  for (Index round = 0; round < kRounds; ++round) {                                 \
    asm volatile(".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" instruction "\n.endr"); \
  }

// Returns the operations in one instruction.
[[gnu::noinline]] int spin([[maybe_unused]] DType dtype) {
#ifdef __x86_64__
  if (dtype == DType::bf16 && __builtin_cpu_supports("avx512bf16")) {
    TURNOUT_SPIN("vzeroall", "vdpbf16ps %zmm14, %zmm15, %zmm\\r")
    return 64;
  }
  if (__builtin_cpu_supports("avx512f")) {
    TURNOUT_SPIN("vzeroall", "vfmadd231ps %zmm14, %zmm15, %zmm\\r")
    return 32;
  }
  if (__builtin_cpu_supports("fma")) {
    TURNOUT_SPIN("vzeroall", "vfmadd231ps %ymm14, %ymm15, %ymm\\r")
    return 16;
  }
#endif
  return 0;  // Not measured on this processor.
}

}  // namespace

double measure_ceiling(DType dtype, int threads) {
  double best = 0;
  for (int repeat = 0; repeat < 3; ++repeat) {
    int operations = 0;
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : operations)
    operations += spin(dtype);
    best = std::max(best, 1e-9 * operations * kChains * kRounds / (omp_get_wtime() - start));
  }
  return best;
}

}  // namespace turnout::bench
