#pragma once

#include "core/function_ref.h"
#include "kernels/context.h"
#include "kernels/cuda/backend.h"

namespace turnout::cuda {

/// Loads libturnout_cuda.so, once. Throws if it was not built.
Backend& library();
/// Runs the same steps on host memory, and the products by their strides, as a GPU of that
/// architecture would be asked to. It is slow, and only for tests.
Backend& emulator(int architecture);

/// Throws an InputError if a kernel has met a bad id or offset since the last call. It does not
/// wait.
void report_faults(Backend& backend, int device);

/// One call's place on a GPU.
class Gpu {
 public:
  /// `reserved_sms` are left to other streams. Refuses a GPU that has no kernels. With `portable`
  /// the architecture's own kernels are not used.
  Gpu(Backend& backend, int device, void* stream, int reserved_sms = 0, bool portable = false);

  int architecture() const { return facts_.architecture; }
  int multiprocessors() const { return facts_.multiprocessors; }
  FaultFlag fault() const { return facts_.fault; }

  /// Calls `work` twice: to measure its workspace, and then with what `allocate` gives for that.
  void run(FunctionRef<void*(Index bytes)> allocate, FunctionRef<void(Context&)> work) const;

  // While measuring, these start nothing.
  void launch(const Context& context, const Step& step) const;
  void launch(Context& context, ProductLaunch product) const;
  void launch(Context& context, const SortLaunch& sort) const;

 private:
  template <class Launch>
  void launch_with_scratch(Context& context, const Launch& launch) const;

  Backend& backend_;
  int device_;
  void* stream_;
  DeviceFacts facts_;
};

/// Refuses a matrix that is not bf16, or whose rows are not whole aligned packs.
PackRows pack_rows(std::string_view name, const Tensor& matrix);
/// Likewise for either type. Returns the stride of its rows, in elements.
Index aligned_stride(std::string_view name, const Tensor& matrices);

}  // namespace turnout::cuda
