#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <vector>

#include "backend/gpus.h"
#include "bindings/module.h"
#include "core/function_ref.h"

namespace turnout::bindings {

/// One call from Python: it borrows tensors by DLPack, then runs kernels on them.
class KernelCall {
 public:
  /// Makes a call that only reads host tensors, and runs no kernel.
  KernelCall() = default;
  /// `place` is a number of threads, or python/turnout/torch/_device.py's GpuPlace.
  explicit KernelCall(nb::handle place);

  bool is_on_gpu() const { return gpu_.has_value(); }
  /// A view that lasts as long as this call. None gives an absent tensor.
  Tensor borrow(nb::handle capsule);
  /// Like `borrow`, for a tensor that has just been allocated and that the kernels will fill.
  Tensor borrow_output(nb::handle capsule);

  /// Runs `work` on the call's device, and then frees what it took from the workspace. On the CPU
  /// it runs without the GIL. For a GPU it is called twice, first as a dry run, and only queues
  /// kernels.
  void run_there(FunctionRef<void(Context&)> work) const;

 private:
  nb::handle place_;
  std::optional<GpuRequest> gpu_;
  std::optional<int> cuda_device_;  // Absent for host memory, which the emulator uses too.
  std::vector<nb::ndarray<>> arrays_;
};

}  // namespace turnout::bindings
