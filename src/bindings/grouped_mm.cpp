// PyTorch's grouped_mm in terms of the grouped products.

#include <algorithm>

#include "bindings/kernel_call.h"
#include "kernels/cpu/groups.h"
#include "kernels/gemm.h"

namespace turnout::bindings {
namespace {

// PyTorch gives only each group's end.
Tensor offsets_from(Context& context, const Tensor& ends, Index rows) {
  check_dense("offs", ends, DType::i64, {ends.size(0)});
  const Tensor offsets = context.workspace().allocate("offsets", DType::i64, {ends.size(0) + 1});
  *offsets.data<Index>() = 0;
  std::copy_n(ends.data<Index>(), ends.size(0), offsets.data<Index>() + 1);
  const cpu::Groups checked(context, offsets, rows, "offs");
  return offsets;
}

void grouped_mm(int threads, nb::handle a, nb::handle b, nb::handle offs, nb::handle result) {
  KernelCall call;
  const Tensor left = call.borrow(a);
  const Tensor right = call.borrow(b);
  const Tensor ends = call.borrow(offs);
  const Tensor out = call.borrow_output(result);
  check_rank("a", left, 2);
  KernelCall::run(threads, [&](Context& context) {
    if (right.rank() == 3) {
      grouped_forward(context, left, right.transposed(), offsets_from(context, ends, left.size(0)),
                      out);
    } else {
      grouped_weight_gradient(context, {left.transposed()}, {right},
                              offsets_from(context, ends, left.size(1)), out, Write::overwrite);
    }
  });
}

void check_offsets(nb::handle offs, Index rows) {
  KernelCall call;
  const Tensor ends = call.borrow(offs);
  KernelCall::run(1, [&](Context& context) { offsets_from(context, ends, rows); });
}

}  // namespace

void bind_grouped_mm(nb::module_& module) {
  module.def("grouped_mm", grouped_mm);
  module.def("check_offsets", check_offsets);
}

}  // namespace turnout::bindings
