#pragma once

#include <nanobind/ndarray.h>

#include <vector>

#include "bindings/module.h"
#include "core/function_ref.h"
#include "kernels/context.h"

namespace turnout::bindings {

/// One call from Python: it borrows tensors by DLPack, then runs kernels on them.
class KernelCall {
 public:
  /// A view that lasts as long as this call. None gives an absent tensor.
  Tensor borrow(nb::handle capsule);
  /// Likewise, for a tensor that has just been allocated and that the kernels will fill.
  Tensor borrow_output(nb::handle capsule);

  /// Runs without the GIL, on the calling thread's own context. What `work` takes from the
  /// workspace is freed afterwards.
  static void run(int threads, FunctionRef<void(Context&)> work);

 private:
  std::vector<nb::ndarray<>> arrays_;
};

}  // namespace turnout::bindings
