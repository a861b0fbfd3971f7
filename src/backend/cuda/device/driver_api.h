#pragma once

#include <cuda.h>

#include "backend/cuda/device/failure.h"

// The few calls that the runtime does not wrap. They are looked up, because linking libcuda would
// turn its absence into a loader's error.

namespace turnout::cuda::device {

CUcontext current_context();

/// Makes a context current for a while. Otherwise the runtime, on a thread that has selected no
/// device, would make one on the first GPU, which takes some 500 MB there.
class InContext {
 public:
  explicit InContext(CUcontext context);
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();

 private:
  bool has_pushed_;
};

/// While this lives, the thread may allocate even though a CUDA graph is being captured.
class DespiteCapture {
 public:
  DespiteCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  DespiteCapture(const DespiteCapture&) = delete;
  DespiteCapture& operator=(const DespiteCapture&) = delete;
  ~DespiteCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Returns and clears this thread's last failure to encode a TMA tensor map. CUTLASS itself only
/// prints such a failure, and goes on to launch.
Failure take_tensor_map_failure();

}  // namespace turnout::cuda::device
