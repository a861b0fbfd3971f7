#include "backend/cuda/gemm/grouped.h"

#include "backend/cuda/gemm/decoding.h"
#include "backend/cuda/gemm/dense.h"
#include "backend/cuda/gemm/group_plan.h"
#include "backend/cuda/gemm/instances.h"
#include "backend/cuda/gemm/operands.h"
#include "backend/cuda/gemm/weights.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/moe/gather.h"

namespace turnout::cuda {
namespace {

// Planning is quadratic in the groups, because each group's warp reads all the offsets.
constexpr Index kMostGroups = 4096;

// A matrix that the groups cut by rows, or a stack with a matrix for each, if CUTLASS can take it.
std::optional<GroupedMatrix> cutlass_matrix(const Tensor& tensor) {
  const auto stride = library_stride(tensor);
  if (!stride || tensor.size(tensor.ndim() - 1) % kPackElements != 0) return {};
  const Index element = size_of(tensor.dtype());
  return tensor.ndim() == 3
             ? GroupedMatrix{pointer<char>(tensor), *stride, tensor.stride(0) * element, 0}
             : GroupedMatrix{pointer<char>(tensor), *stride, 0, *stride * element};
}

// The groups of one grouped GEMM. It takes the same workspace whichever kernel multiplies.
class GemmGroups {
 public:
  GemmGroups(Context& context, const Tensor& offsets, Index rows, bool follows_others = false)
      : context_(context),
        scope_(context.workspace()),
        offsets_(offsets),
        count_(offsets.size(0) - 1),
        rows_(rows),
        follows_others_(follows_others),
        checked_(take<Index>(count_ + 1)),
        problems_{take<std::int32_t>(3 * count_),
                  take<void*>(count_),
                  take<void*>(count_),
                  take<void*>(count_),
                  take<Index>(count_),
                  take<Index>(count_),
                  take<Index>(count_)} {
    require(count_ <= kMostGroups, "there are {} groups; on a GPU there may be at most {}", count_,
            kMostGroups);
    if (Gpu::of(context).fast().grouped) {
      GroupedGemm whole{};
      whole.multiprocessors = Gpu::of(context).multiprocessors();
      count_in_workspace(context, scratch_bytes_of(whole));
    }
  }

  Index count() const { return count_; }

  // The validated offsets, which `check` fills, and so does `multiply` if it succeeds.
  const Index* checked_offsets(Index from = 0) const {
    return checked_ == nullptr ? nullptr : checked_ + from;
  }

  void check(const GroupLayout& layout = {}) const {
    launch(context_, {ceil_div(count_ + 1, PlanGroups::kWarps)},
           PlanGroups{pointer<Index>(offsets_), static_cast<int>(count_), rows_, follows_others_,
                      checked_, layout, Gpu::of(context_).error_flag()});
  }

  // Multiplies with CUTLASS, or returns false if CUTLASS cannot take these tensors as they are
  // stored.
  bool multiply(GemmKind kind, const Tensor& a, const Tensor& b, const Tensor& out, float factor,
                Write write) const {
    Gpu& gpu = Gpu::of(context_);
    const DType out_type = kind == GemmKind::weight_gradient_f32 ? DType::f32 : DType::bf16;
    const auto left = cutlass_matrix(a), right = cutlass_matrix(b), result = cutlass_matrix(out);
    const Index n = out.size(out.ndim() - 1);
    if (!gpu.fast().grouped || !left || !right || !result || a.dtype() != DType::bf16 ||
        b.dtype() != DType::bf16 || out.dtype() != out_type ||
        std::max({rows_, a.size(1), n}) >= Index{1} << 31) {
      return false;
    }
    // The width of `a` is m in a weight gradient, and else k.
    const auto width = static_cast<std::int32_t>(a.size(1));
    check({is_weight_gradient(kind), width, static_cast<std::int32_t>(n), width, *left, *right,
           *result, problems_});
    launch(context_,
           GroupedGemm{.instance = choose_instance(gpu.architecture(), kind, rows_, count_, n),
                       .groups = static_cast<int>(count_),
                       .problems = problems_,
                       .alpha = factor,
                       .beta = write == Write::accumulate ? 1.0F : 0.0F});
    return true;
  }

 private:
  template <class T>
  T* take(Index count) {
    return take_workspace<T>(context_, "gemm.groups", count);
  }

  Context& context_;
  Arena::Scope scope_;
  Tensor offsets_;
  Index count_, rows_;
  bool follows_others_;
  Index* checked_;
  GroupProblems problems_;
};

Index blocks_to_clear(const Tensor& matrix, Index most) {
  return matrix.elements() == 0 ? 0 : std::min(ceil_div(matrix.size(0), RowClearing::kWarps), most);
}

void clear_tail(const Context& context, const GemmGroups& groups, const Tensor& out) {
  launch(context, {blocks_to_clear(out, 256)},
         ClearTail{{}, rows_of(out), out.size(0), groups.checked_offsets(groups.count())});
}

// Multiplies `count` of the groups, from `first` on.
void multiply_some_groups(Context& context, const Tensor& input, const WeightView& all,
                          const Tensor& offsets, Index first, Index count, const Tensor& out,
                          float factor, Write write) {
  const Index rows = input.size(0);
  const Arena::Scope scope(context.workspace());
  const Tensor weights = matrices_of(context, all, first, count);
  const GemmGroups groups(context, offsets.slice(0, first, count + 1), rows, first > 0);
  // A single group is a dense GEMM over all rows, since those past its end are cleared afterwards.
  const bool is_dense = all.size(0) == 1 && Gpu::of(context).fast().dense;
  const bool is_as_stored = weights.stride(2) == 1;
  if (is_dense) {
    groups.check();
    multiply_dense(context, input, weights[0].transposed(), out, factor, write);
  } else if (!groups.multiply(is_as_stored ? GemmKind::forward : GemmKind::input_gradient, input,
                              is_as_stored ? weights : weights.transposed(), out, factor, write)) {
    groups.check();
    const Index down = groups.count() == 0 ? 0 : PlainGemm::first_tile(groups.count(), rows);
    launch(context, {down * plain_tiles(out.size(1))},
           PlainGemm{.a = plain_operand(input),
                     .b = plain_operand(weights),
                     .out = rows_of(out),
                     .m = rows,
                     .k = input.size(1),
                     .cut = PlainGemm::Cut::m,
                     .offsets = groups.checked_offsets(),
                     .groups = groups.count(),
                     .factor = factor,
                     .accumulates = write == Write::accumulate});
  }
  if (first + count < all.size(0) || (write == Write::accumulate && !is_dense)) return;
  clear_tail(context, groups, out);
}

}  // namespace

void multiply_groups(Context& context, const Tensor& input, const WeightView& weights,
                     const Tensor& offsets, const Tensor& out, float factor, Write write) {
  if (context.is_decoding()) {
    const GemmGroups all(context, offsets, input.size(0));
    all.check();
    multiply_decoding(context, input, weights, all.checked_offsets(), out, factor, write);
    if (write == Write::overwrite) clear_tail(context, all, out);
    return;
  }
  const Index groups = weights.size(0), most = std::max<Index>(experts_at_once(weights), 1);
  for (Index first = 0; first == 0 || first < groups; first += most) {
    multiply_some_groups(context, input, weights, offsets, first, std::min(most, groups - first),
                         out, factor, write);
  }
}

void grouped_forward(Context& context, const Tensor& input, const Tensor& weights,
                     const Tensor& offsets, const Tensor& out) {
  multiply_groups(context, input, weights, offsets, out, 1, Write::overwrite);
}

// Even one group cannot go to cuBLASLt, because what lies past its end would enter the sums.
void grouped_weight_gradient(Context& context, const RowSource& d_out, const RowSource& input,
                             const Tensor& offsets, const Tensor& d_weights, Write write) {
  const Arena::Scope scope(context.workspace());
  const Tensor left = gathered(context, d_out), right = gathered(context, input);
  const GemmGroups groups(context, offsets, left.size(0));
  if (d_weights.elements() == 0) return groups.check();
  Rows out = rows_of(d_weights[0]);
  out.is_aligned = has_aligned_rows(d_weights);
  const Index m = d_weights.size(1), group_bytes = d_weights.stride(0) * size_of(d_weights.dtype());
  if (groups.multiply(out.is_bf16 ? GemmKind::weight_gradient : GemmKind::weight_gradient_f32, left,
                      right, d_weights, 1, write)) {
    if (write == Write::accumulate) return;
    return launch(context, {blocks_to_clear(d_weights[0], 8), groups.count()},
                  ClearEmptyGroups{{}, out, m, group_bytes, groups.checked_offsets()});
  }
  groups.check();
  launch(context, {plain_tiles(m) * plain_tiles(out.width), groups.count()},
         PlainGemm{.a = plain_operand(left.transposed()),
                   .b = plain_operand(right.transposed()),
                   .out = out,
                   .out_group_bytes = group_bytes,
                   .m = m,
                   .k = left.size(0),
                   .offsets = groups.checked_offsets(),
                   .factor = 1,
                   .accumulates = write == Write::accumulate});
}

}  // namespace turnout::cuda
