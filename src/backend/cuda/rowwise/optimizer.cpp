#include "backend/cuda/rowwise/optimizer.h"

#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {
namespace {

// Fills `kernel.table` with as many slices as it holds, again and again, and each time calls
// `start` with the number of their chunks.
template <class Kernel, class Slice>
void for_each_slice_table(Kernel& kernel, const std::vector<Slice>& slices,
                          FunctionRef<void(Index blocks)> start) {
  auto& table = kernel.table;
  for (std::size_t next = 0; next < slices.size();) {
    Index blocks = 0;
    for (table.count = 0; table.count < table.kMostSlices && next < slices.size(); ++next) {
      if (slices[next].size == 0) continue;
      table.slices[table.count] = slices[next];
      table.first_blocks[table.count++] = static_cast<int>(blocks);
      blocks += ceil_div(slices[next].size, Kernel::kChunk);
    }
    start(blocks);
  }
}

// Appends up to three slices. If the four f32 arrays are misaligned alike, the middle slice takes
// 16-byte accesses.
void append_adamw_slices(const AdamWTensors& tensors, std::vector<AdamWSlice>& slices) {
  const auto append = [&](Index first, Index size, bool is_wide) {
    const auto part = [&](const Tensor& whole) {
      return whole ? whole.flattened().slice(0, first, size) : whole;
    };
    slices.push_back({pointer<float>(part(tensors.weight)), pointer<float>(part(tensors.gradient)),
                      pointer<float>(part(tensors.mean)), pointer<float>(part(tensors.square_mean)),
                      pointer<std::uint16_t>(part(tensors.rounded)), size, tensors.decays,
                      is_wide});
  };
  const Index size = tensors.weight.elements();
  const Index lead = elements_before_boundary(
      {tensors.weight, tensors.gradient, tensors.mean, tensors.square_mean});
  if (lead < 0 || size < UpdateAdamW::kChunk) return append(0, size, false);
  const Index tail = (size - lead) % UpdateAdamW::kQuad;
  if (lead > 0) append(0, lead, false);
  append(lead, size - lead - tail, true);
  if (tail > 0) append(size - tail, tail, false);
}

}  // namespace

void sum_of_squares(Context& context, std::span<const Tensor> tensors, const Tensor& sum) {
  std::vector<SquaredSlice> slices;
  Index chunks = 0;
  for (const Tensor& tensor : tensors) {
    slices.push_back({pointer<char>(tensor), tensor.elements(), tensor.dtype() == DType::bf16});
    chunks += ceil_div(tensor.elements(), SumChunkSquares::kChunk);
  }
  const Arena::Scope scope(context.workspace());
  auto* sums = take_workspace<float>(context, "partial sums", chunks);
  if (context.is_dry_run()) return;
  SumChunkSquares kernel{{}, sums};
  for_each_slice_table(kernel, slices, [&](Index blocks) {
    launch(context, {blocks}, kernel);
    kernel.sums += blocks;
  });
  launch(context, {}, AddChunkSums{sums, chunks, pointer<double>(sum)});
}

void adamw_update(Context& context, std::span<const AdamWTensors> parameters,
                  const AdamWStep& step) {
  std::vector<AdamWSlice> slices;
  std::vector<QuantizedAdamWSlice> quantized_slices;
  for (const AdamWTensors& each : parameters) {
    if (each.moments) {
      quantized_slices.push_back({pointer<float>(each.weight), pointer<float>(each.gradient),
                                  pointer<std::uint16_t>(each.moments),
                                  pointer<std::uint16_t>(each.rounded), each.weight.elements(),
                                  each.decays});
    } else {
      append_adamw_slices(each, slices);
    }
  }
  UpdateQuantizedAdamW quantized{{}, step.factors(true)};
  for_each_slice_table(quantized, quantized_slices,
                       [&](Index blocks) { launch(context, {blocks}, quantized); });
  UpdateAdamW kernel{{}, step.factors(true)};
  for_each_slice_table(kernel, slices, [&](Index blocks) { launch(context, {blocks}, kernel); });
}

}  // namespace turnout::cuda
