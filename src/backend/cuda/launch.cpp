#include "backend/cuda/launch.h"

namespace turnout::cuda {
namespace {

template <class Call>
void call_library(Context& context, const Call& call, Index scratch_bytes) {
  const Arena::Scope scope(context.workspace());
  const Scratch scratch{take_workspace<char>(context, "library scratch", scratch_bytes),
                        scratch_bytes};
  if (context.is_dry_run()) return;
  const Gpu& gpu = Gpu::of(context);
  succeed(gpu.driver().run(call, scratch, gpu.stream_handle()));
}

}  // namespace

bool has_aligned_rows(const Tensor& tensor) {
  auto starts = reinterpret_cast<std::intptr_t>(tensor.data());
  for (int axis = 0; axis < tensor.ndim() - 1; ++axis) {
    if (tensor.size(axis) > 1) starts |= tensor.stride(axis) * size_of(tensor.dtype());
  }
  return starts % kPackBytes == 0;
}

Rows rows_of(const Tensor& tensor) {
  if (!tensor) return {};
  const bool is_vector = tensor.ndim() == 1;
  const Index width = tensor.size(is_vector ? 0 : 1) * (tensor.ndim() == 3 ? tensor.size(2) : 1);
  const Index stride = is_vector || tensor.size(0) == 1 ? 0 : tensor.stride(0);
  expect(tensor.ndim() < 3 || tensor.size(1) == 1 || tensor.stride(1) == tensor.size(2));
  const Index starts =
      reinterpret_cast<std::intptr_t>(tensor.data()) | stride * size_of(tensor.dtype());
  return {pointer<char>(tensor), stride, width, tensor.dtype() == DType::bf16,
          starts % kPackBytes == 0};
}

void launch(const Context& context, const KernelLaunch& kernel) {
  const auto [x, y, z] = kernel.grid;
  require(x < Index{1} << 31 && y < 65536 && z < 65536,
          "a kernel would need {} x {} x {} blocks, which is more than a GPU starts", x, y, z);
  if (context.is_dry_run() || x * y * z == 0) return;
  const Gpu& gpu = Gpu::of(context);
  succeed(gpu.driver().launch(kernel, gpu.stream_handle()));
}

Grid grid_for_each(Index count) {
  constexpr Index kMostBlocks = Index{1} << 20;
  return {std::min(ceil_div(count, kForEachThreads), kMostBlocks)};
}

void set_bytes(const Context& context, const Tensor& tensor, int value) {
  expect(tensor.is_contiguous());
  if (context.is_dry_run() || tensor.elements() == 0) return;
  const Gpu& gpu = Gpu::of(context);
  succeed(
      gpu.driver().set_bytes(pointer<void>(tensor), value, tensor.bytes(), gpu.stream_handle()));
}

void launch(Context& context, const DenseGemm& gemm) {
  call_library(context, gemm, Gpu::of(context).facts().dense_scratch_bytes);
}

void launch(Context& context, GroupedGemm gemm) {
  gemm.multiprocessors = Gpu::of(context).multiprocessors();
  gemm.device = Gpu::of(context).index();
  call_library(context, gemm, scratch_bytes_of(gemm));
}

void launch(Context& context, const RadixSort& sort) {
  if (sort.count > 0) call_library(context, sort, scratch_bytes_of(sort));
}

}  // namespace turnout::cuda
