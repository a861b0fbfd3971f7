// PyTorch's grouped_mm in terms of the grouped GEMMs.

#include "bindings/kernel_call.h"
#include "core/error.h"
#include "ops/checks.h"
#include "ops/gemm.h"

namespace turnout::bindings {
namespace {

// Checks offsets in host memory under the name that users know. On a GPU the kernels check them.
void check_on_host(const Tensor& offsets, Index rows) {
  if (offsets.device() == Device::cpu) check_offset_values("offs", offsets, rows);
}

void grouped_mm(nb::handle place, nb::handle a, nb::handle b, nb::handle bounds, nb::handle result,
                bool accumulates) {
  KernelCall call(place);
  const Tensor left = call.borrow(a);
  const Tensor right = call.borrow(b);
  const Tensor offsets = call.borrow(bounds);
  const Tensor out = call.borrow_output(result);
  check_rank("a", left, 2);
  const bool cuts_rows = right.ndim() == 3;
  expect(!cuts_rows || !accumulates);
  call.run_there([&](Context& context) {
    check_on_host(offsets, left.size(cuts_rows ? 0 : 1));
    cuts_rows ? grouped_forward(context, left, right.transposed(), offsets, out)
              : grouped_weight_gradient(context, {left.transposed()}, {right}, offsets, out,
                                        accumulates ? Write::accumulate : Write::overwrite);
  });
}

void check_host_offsets(nb::handle bounds, Index rows) {
  KernelCall call;
  const Tensor offsets = call.borrow(bounds);
  check_on_host(offsets, rows);
}

}  // namespace

void bind_grouped_mm(nb::module_& module) {
  module.def("grouped_mm", grouped_mm);
  module.def("check_offsets", check_host_offsets);
}

}  // namespace turnout::bindings
