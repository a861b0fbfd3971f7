#include "backend/cuda/gemm/dense.h"

#include "backend/cuda/gemm/decoding.h"
#include "backend/cuda/gemm/operands.h"
#include "backend/cuda/gemm/sum_parts.h"
#include "backend/cuda/gemm/weights.h"
#include "backend/cuda/kernels.h"

namespace turnout::cuda {
namespace {

void sum_gemm_parts(const Context& context, const Tensor& parts, const Tensor& bias,
                    const Tensor& out, Write write) {
  if (out.elements() == 0) return;
  const Index rows = out.size(0);
  const auto spread = RowSpread::over_packs(out.size(1));
  launch_each(context, spread.count(rows),
              SumGemmParts{rows_of(parts), rows_of(bias), rows_of(out), parts.size(0) / rows, rows,
                           write == Write::accumulate, spread});
}

// An f32 matrix in the workspace. Both sizes are padded, so that its transpose takes the same room.
Tensor aligned_f32_matrix(Context& context, Index rows, Index columns) {
  constexpr Index kInAPack = kPackBytes / sizeof(float);
  const Shape padded{round_up(rows, kInAPack), round_up(columns, kInAPack)};
  return context.workspace()
      .allocate("gemm.f32", DType::f32, padded)
      .slice(0, 0, rows)
      .slice(1, 0, columns);
}

// An operand for cuBLASLt, which wants both in one type, so a bf16 one may be widened to f32.
class LibraryOperand {
 public:
  LibraryOperand(Context& context, const Tensor& matrix, DType type) {
    const bool has_rows = matrix.stride(1) == 1 || matrix.size(1) == 1;
    is_transposed_ = !has_rows || (!library_stride(matrix) && library_stride(matrix.transposed()));
    given_ = is_transposed_ ? matrix.transposed() : matrix;
    taken_ = matrix.dtype() == type ? given_
                                    : aligned_f32_matrix(context, given_.size(0), given_.size(1));
  }

  bool is_transposed() const { return is_transposed_; }
  std::optional<Index> stride() const { return library_stride(taken_); }

  const void* prepare(const Context& context) const {
    if (taken_.dtype() != given_.dtype()) {
      sum_gemm_parts(context, given_, {}, taken_, Write::overwrite);
    }
    return pointer<void>(taken_);
  }

 private:
  Tensor given_, taken_;
  bool is_transposed_;
};

// The fallback GEMM uses split-K if it has few tiles and a long K, as a router's gradient does.
// Each part of K is a "run".
constexpr Index kShortestRun = 512, kBlocksToFillGpu = 512;

Index most_runs(Index k) { return std::min(k / kShortestRun, kBlocksToFillGpu); }

Index plain_tiles_in(const Tensor& out) {
  return plain_tiles(out.size(0)) * plain_tiles(out.size(1));
}

// Split-K's workspace. Fewer tiles may mean more runs, so this is a bound that never grows as the
// output shrinks.
Index bytes_for_runs(const Tensor& out, Index k) {
  constexpr Index kTileBytes = sizeof(float) * PlainGemm::kTile * PlainGemm::kTile;
  if (most_runs(k) < 2) return 0;
  return std::min(most_runs(k) * plain_tiles_in(out), kBlocksToFillGpu) * kTileBytes;
}

void multiply_plainly(Context& context, const Tensor& left, const Tensor& right, const Tensor& out,
                      float factor, Write write) {
  const Index m = out.size(0), n = out.size(1), k = left.size(1), tiles = plain_tiles_in(out);
  PlainGemm gemm{.a = plain_operand(left),
                 .b = plain_operand(right.transposed()),
                 .out = rows_of(out),
                 .m = m,
                 .k = k,
                 .run = k,
                 .factor = factor,
                 .accumulates = write == Write::accumulate};
  const Index runs = std::min(most_runs(k), kBlocksToFillGpu / tiles);
  if (runs < 2) return launch(context, {tiles}, gemm);

  const Arena::Scope scope(context.workspace());
  const Index stride = round_up(n, kPackElements);
  const Tensor parts =
      context.workspace().allocate("gemm.parts", DType::f32, {runs * m, stride}).slice(1, 0, n);
  gemm.out = rows_of(parts);
  gemm.out_group_bytes = m * stride * size_of(DType::f32);
  gemm.run = round_up(ceil_div(k, runs), PlainGemm::kDepth);
  gemm.accumulates = false;
  launch(context, {tiles, runs}, gemm);
  sum_gemm_parts(context, parts, {}, out, write);
}

}  // namespace

void multiply_dense(Context& context, const Tensor& left, const Tensor& right, const Tensor& out,
                    float factor, Write write) {
  if (out.elements() == 0) return;
  if (context.is_decoding())
    return multiply_decoding(context, left, right.transposed(), nullptr, out, factor, write);
  const Index m = out.size(0), n = out.size(1), k = left.size(1);
  Gpu& gpu = Gpu::of(context);
  if (!gpu.fast().dense) {
    count_in_workspace(context, bytes_for_runs(out, k));
    return multiply_plainly(context, left, right, out, factor, write);
  }

  const Arena::Scope scope(context.workspace());
  const DType type = left.dtype() == right.dtype() ? left.dtype() : DType::f32;
  const LibraryOperand first(context, left, type), second(context, right, type);
  const bool rounds_after = type == DType::f32 && out.dtype() == DType::bf16;
  const Tensor sums = rounds_after ? aligned_f32_matrix(context, m, n) : out;
  count_in_workspace(context, std::max(gpu.facts().dense_scratch_bytes, bytes_for_runs(out, k)));
  const auto ldb = first.stride(), lda = second.stride(), ldc = library_stride(sums);
  if (!lda || !ldb || !ldc) return multiply_plainly(context, left, right, out, factor, write);

  // cuBLASLt is column-major, so it sees each matrix transposed: outᵀ = rightᵀ · leftᵀ.
  launch(context, DenseGemm{.transposes_a = second.is_transposed(),
                            .transposes_b = first.is_transposed(),
                            .m = n,
                            .n = m,
                            .k = k,
                            .input = type,
                            .output = sums.dtype(),
                            .a = second.prepare(context),
                            .b = first.prepare(context),
                            .c = pointer<void>(sums),
                            .lda = *lda,
                            .ldb = *ldb,
                            .ldc = *ldc,
                            .alpha = factor,
                            .beta = write == Write::accumulate && !rounds_after ? 1.0F : 0.0F,
                            .multiprocessors = gpu.multiprocessors()});
  if (rounds_after) sum_gemm_parts(context, sums, {}, out, write);
}

void multiply_by_weights(Context& context, const Tensor& input, const WeightView& weights,
                         const Tensor& out, float factor, Write write) {
  if (context.is_decoding())
    return multiply_decoding(context, input, weights, nullptr, out, factor, write);
  multiply_dense(context, input, matrices_of(context, weights, 0, 1)[0].transposed(), out, factor,
                 write);
}

void matmul(Context& context, const Tensor& left, const Tensor& right, const Tensor& out,
            Write write) {
  multiply_dense(context, left, right, out, 1, write);
}

void project(Context& context, const Projection& projection, const Tensor& bias,
             const Tensor& input, const Tensor& low_rank, const Tensor& out, Write write) {
  const Arena::Scope scope(context.workspace());
  // cuBLASLt's own bias would have to be rounded to the output's type.
  const bool rounds_after = bias && out.dtype() == DType::bf16;
  const Tensor sums = rounds_after ? aligned_f32_matrix(context, out.size(0), out.size(1)) : out;
  Write next = rounds_after ? Write::overwrite : write;
  // The adapter's term is the smaller, so it goes first, and rounding it costs next to nothing.
  if (projection.lora_a) {
    multiply_dense(context, input, projection.lora_a[0].transposed(), low_rank,
                   projection.lora_scale, Write::overwrite);
    multiply_dense(context, low_rank, projection.lora_b[0].transposed(), sums, 1, next);
    next = Write::accumulate;
  }
  multiply_by_weights(context, input, projection.weight, sums, 1, next);
  if (bias) sum_gemm_parts(context, sums, bias, out, rounds_after ? write : Write::overwrite);
}

}  // namespace turnout::cuda
