#pragma once

#include <string>
#include <vector>

#include "backend/cpu/simd/simd.h"
#include "backend/gpus.h"
#include "core/random.h"
#include "support/reference.h"

namespace turnout::testing {

struct KernelCase {
  std::string name;
  DType dtype;
  std::optional<cpu::Simd> simd{};  // Absent for the CUDA back end, on the emulator.
  FastKernels fast{};
};

/// Each runnable instruction set with each type. Where the bf16 instruction is missing there is
/// also a case that emulates it, so the layouts that only it uses are tested everywhere. Then
/// the CUDA back end: f32 on its plain kernels, and bf16 on those and on its fast ones.
std::vector<KernelCase> kernel_cases();
void PrintTo(const KernelCase& kernel_case, std::ostream* out);

/// On the emulated machine that has these options; see emulator/emulator.h.
Context emulated_context(const std::string& options, const GpuRequest& request = {});

/// Seeded random inputs. All scratch, and every output, starts as NaN. The emulator runs work at
/// once and leaves its memory open, so a test reads and writes tensors alike on every back end.
class KernelTest : public ::testing::TestWithParam<KernelCase> {
 protected:
  KernelTest();

  DType dtype() const { return GetParam().dtype; }
  bool is_on_gpu() const { return !GetParam().simd; }
  /// For a result that has been through this many roundings to the case's type, and sums in f32.
  double tolerance(double roundings) const { return roundings * rounding_of(dtype()) + 4e-6; }

  Index between(Index lowest, Index highest);
  Tensor empty(const Shape& shape) { return empty(shape, dtype()); }
  Tensor empty(const Shape& shape, DType type) { return arena.allocate("test", type, shape); }
  Tensor random(const Shape& shape, float deviation = 1) {
    return random(shape, dtype(), deviation);
  }
  Tensor random(const Shape& shape, DType type, float deviation = 1);
  Tensor integers(const std::vector<Index>& values);
  Tensor random_integers(Index count, Index lowest, Index highest);
  Tensor offsets_of(const std::vector<Index>& sizes);

  /// Runs `kernel` on 1 and 3 threads and with the tasks of 64 in reverse order, or with the GPU's
  /// threads in both orders, and expects the same bits in `outputs` each time.
  void run_on_any_threads(const std::vector<Tensor>& outputs,
                          const std::function<void(Context&)>& kernel);

  Context context = new_context(2);
  Arena arena = context.new_arena();

 private:
  static Context new_context(int threads);

  Index draws_ = 0;
};

#define TURNOUT_ON_EVERY_KERNEL(Suite)                                     \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::ValuesIn(kernel_cases()), \
                           ::testing::PrintToStringParamName())

}  // namespace turnout::testing
