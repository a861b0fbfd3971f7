#include "backend/check/cases.h"
#include "ops/gemm.h"

namespace turnout {

// The values are random, because a GPU multiplies zeros faster.
GpuPeaks measure_gpu_peaks(Context& gpu, DType precision, Index side) {
  const auto timed = [&](check::Trial::Body body) {
    check::Trial trial(gpu, precision, check::Trial::Aim::time, body);
    trial.perform(body);
    return trial.timing();
  };
  const KernelTiming gemm = timed([&](check::Trial& trial) {
    const Tensor left = trial.input(precision, {side, side});
    const Tensor right = trial.input(precision, {side, side});
    const Tensor out = trial.output("out", precision, {side, side});
    trial.run([&] { matmul(trial.context(), left, right.transposed(), out); },
              {check::gemm_flops(side, side, side)});
  });
  // A contiguous copy is the driver's own, and no kernel of ours.
  const KernelTiming copying = timed([&](check::Trial& trial) {
    const Tensor from = trial.input(DType::f32, {2 * side, side});
    const Tensor to = trial.output("to", DType::f32, from.shape());
    trial.run([&] {
      if (!trial.context().is_dry_run()) trial.context().backend().stream().copy(from, to);
    });
  });
  return {gemm.flops / gemm.seconds, copying.bytes / copying.seconds};
}

}  // namespace turnout
