#include <numeric>
#include <tuple>

#include "backend/cpu/kernels.h"
#include "backend/cpu/rowwise/pieces.h"

namespace turnout::cpu {

void copy(Context& context, const Tensor& input, const Tensor& out, Write write) {
  Pieces(out).for_each(context, [&](const Piece& piece) {
    simd_of(context).scale(piece.of(input), 1, piece.of(out), piece.count,
                           write == Write::accumulate);
  });
}

void copy_part(Context& context, const Tensor& input, const Tensor& out) {
  const Index width = out.size(out.ndim() - 1);
  const Index from = input.ndim() == 3 ? input.size(1) : 1, to = out.ndim() == 3 ? out.size(1) : 1;
  const Arena::Scope scope(context.workspace());
  const Tensor scratch = worker_scratch(context, "summed heads", width);
  parallel_rows(context, {out.size(0), std::max(from, to) * width},
                [&](Index row, Index, int worker) {
                  const auto head_of = [&](const Tensor& tensor, Index head) {
                    return row_of(tensor, row) + head * tensor.stride(1);
                  };
                  auto* sum = scratch.row<float>(worker);
                  for (Index head = 0; from > to && head < from; ++head) {
                    simd_of(context).scale(head_of(input, head), 1, sum, width, head > 0);
                  }
                  for (Index head = 0; head < to; ++head) {
                    simd_of(context).scale(from > to ? sum : head_of(input, head % from), 1,
                                           head_of(out, head), width, false);
                  }
                });
}

void scale_in_place(Context& context, const Tensor& tensor, float factor) {
  Pieces(tensor).for_each(context, [&](const Piece& piece) {
    simd_of(context).scale(piece.of(tensor), factor, piece.of(tensor), piece.count, false);
  });
}

void fill(Context& context, const Tensor& out, float value) {
  Pieces(out).for_each(context, [&](const Piece& piece) {
    if (is_bf16(out)) {
      std::fill_n(out.data<Bf16>() + piece.first, piece.count, Bf16::round(value));
    } else if (out.dtype() == DType::i64) {
      std::fill_n(out.data<Index>() + piece.first, piece.count, static_cast<Index>(value));
    } else {
      std::fill_n(out.data<float>() + piece.first, piece.count, value);
    }
  });
}

void fill_normal(Context& context, const Tensor& out, const CounterRng& random, float deviation,
                 Index first) {
  const Index odd = first % 2;
  Pieces(out).for_each(context, [&](const Piece& piece) {
    float values[Pieces::kElements + 2];
    for (Index i = 0; i < piece.count + odd; i += 2) {
      std::tie(values[i], values[i + 1]) = random.normal_pair((first + piece.first + i) / 2);
    }
    simd_of(context).scale(values + odd, deviation, piece.of(out), piece.count, false);
  });
}

void sum_of_squares(Context& context, std::span<const Tensor> tensors, const Tensor& sum) {
  Pieces pieces;
  for (const Tensor& tensor : tensors) pieces.add(tensor);
  if (context.is_dry_run()) return;
  std::vector<float> sums(pieces.count());
  pieces.for_each(context, [&](const Piece& piece) {
    const Row values = piece.of(tensors[piece.tensor]);
    sums[piece.number] = simd_of(context).dot(values, values, piece.count);
  });
  *sum.data<double>() = std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace turnout::cpu
