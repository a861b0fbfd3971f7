#include "backend/factory.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "backend/cpu/parallel.h"
#include "backend/cpu/simd/simd.h"
#include "core/clock.h"

namespace turnout {
namespace {

constexpr Index kRounds = 5'000'000;
constexpr int kChains = 14;  // Enough independent sums to hide the latency.

// Runs the instruction, whose destination is register \r, on each chain in turn.
#define TURNOUT_SPIN(instruction)                                                            \
  asm volatile("vzeroall" ::                                                                 \
                   : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
                     "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");          \
  for (Index round = 0; round < kRounds; ++round) {                                          \
    asm volatile(".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" instruction "\n.endr");          \
  }                                                                                          \
  asm volatile("vzeroupper");

#ifdef __x86_64__
// Four accumulator tiles hide the latency. An instruction does 16,384 FLOPs, so it runs fewer
// rounds.
int spin_tiles() {
  constexpr int kFewer = 4;
  alignas(64) std::array<std::uint8_t, 64> shapes{1};
  for (int tile = 0; tile < 8; ++tile) {
    shapes[16 + 2 * tile] = 64;  // Bytes in a row.
    shapes[48 + tile] = 16;      // Rows.
  }
  asm volatile("ldtilecfg %0" ::"m"(shapes));
  for (Index round = 0; round < kRounds * kChains / 4 / kFewer; ++round)
    asm volatile(".irp r,0,1,2,3\ntdpbf16ps %tmm4, %tmm5, %tmm\\r\n.endr");
  asm volatile("tilerelease");
  return 16384 / kFewer;
}
#endif

// Runs the multiply-add loop, and returns the FLOPs of one instruction.
[[gnu::noinline]] int spin([[maybe_unused]] std::string_view instruction_set,
                           [[maybe_unused]] DType dtype) {
#ifdef __x86_64__
  if (instruction_set == "amx" && dtype == DType::bf16) return spin_tiles();
  if (instruction_set == "avx512-bf16" && dtype == DType::bf16) {
    TURNOUT_SPIN("vdpbf16ps %zmm14, %zmm15, %zmm\\r")
    return 64;
  }
  if (instruction_set == "amx" || instruction_set.starts_with("avx512")) {
    TURNOUT_SPIN("vfmadd231ps %zmm14, %zmm15, %zmm\\r")
    return 32;
  }
  if (instruction_set == "avx2") {
    TURNOUT_SPIN("vfmadd231ps %ymm14, %ymm15, %ymm\\r")
    return 16;
  }
#endif
  return 0;
}

}  // namespace

double measure_ceiling(const Context& context, DType dtype) {
  double best = 0;
  for (int repeat = 0; repeat < 3; ++repeat) {
    std::atomic<int> operations = 0;
    const double start = now();
    cpu::parallel_for(context, context.threads(),
                      [&](Index, int) { operations += spin(cpu::simd_of(context).name, dtype); });
    best = std::max(best, 1e-9 * operations * kChains * kRounds / (now() - start));
  }
  return best;
}

}  // namespace turnout
