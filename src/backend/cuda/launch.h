#pragma once

#include <typeinfo>

#include "backend/cuda/gpu.h"
#include "core/error.h"

// Starting kernels and library calls on a context's stream. In a dry run these take their workspace
// and start nothing, and every pointer is null, so a kernel's host side needs no case of its own.
// Null looks aligned, so a path for misaligned rows must take no more workspace than the other.

namespace turnout::cuda {

/// Every pointer that a kernel gets comes from here, so that none is the host's. Null if absent.
template <class T>
T* pointer(const Tensor& tensor) {
  expect(!tensor || tensor.device() == Device::cuda);
  return tensor.data<T>();
}

/// Whether every row starts on a boundary of 16 bytes.
bool has_aligned_rows(const Tensor& tensor);
/// A matrix, or a vector as one row. Of [tokens, heads, width] with contiguous heads, a row for
/// each token. An absent tensor gives absent rows.
Rows rows_of(const Tensor& tensor);

/// `count` values of any type, from the workspace.
template <class T>
T* take_workspace(Context& context, std::string_view name, Index count) {
  const Index words = ceil_div(count * Index{sizeof(T)}, 8);
  return pointer<T>(context.workspace().allocate(name, DType::i64, {words}));
}

template <class Kernel>
KernelLaunch launch_of(const Kernel& kernel, Grid grid) {
  return {typeid(Kernel).name(), &kernel, sizeof kernel, grid};
}

/// An empty grid starts nothing. `y` and `z` are at most 65,535.
void launch(const Context& context, const KernelLaunch& kernel);

template <class Kernel>
void launch(const Context& context, Grid grid, const Kernel& kernel) {
  launch(context, launch_of(kernel, grid));
}

Grid grid_for_each(Index count);

/// Runs `step(i)` for each i below `count`. The kernel to export is ForEach<Step>.
template <class Step>
void launch_each(const Context& context, Index count, const Step& step) {
  launch(context, grid_for_each(count), ForEach<Step>{step, count});
}

/// Sets every byte of a contiguous tensor: 0, or 0xff for -1.
void set_bytes(const Context& context, const Tensor& tensor, int value);

void launch(Context& context, const DenseGemm& gemm);
/// This overload fills in `multiprocessors` and `device`.
void launch(Context& context, GroupedGemm gemm);
void launch(Context& context, const RadixSort& sort);

}  // namespace turnout::cuda
