#include <utility>

#include "backend/cuda/attention/delta.h"
#include "backend/cuda/attention/mma_backward.h"
#include "backend/cuda/attention/mma_forward.h"
#include "backend/cuda/attention/mma_shapes.h"
#include "backend/cuda/attention/plain.h"
#include "backend/cuda/kernels.h"

namespace turnout::cuda {
namespace flash {
namespace {

Heads heads_of(const Tensor& tensor) {
  return {{pointer<char>(tensor), tensor.stride(0), tensor.size(2), tensor.dtype() == DType::bf16,
           has_aligned_rows(tensor)},
          tensor.stride(1)};
}

Problem problem_of(const Attention& attention) {
  const Index tokens = attention.queries.size(0), keys = attention.keys.size(0);
  require(keys <= kMostKeys, "attention on a GPU takes at most {} keys, not {}", kMostKeys, keys);
  const Index window = attention.window > 0 ? std::min(attention.window, keys) : keys;
  return {.queries = heads_of(attention.queries),
          .keys = heads_of(attention.keys),
          .values = heads_of(attention.values),
          .out = heads_of(attention.out),
          .log_sum_exp = {pointer<float>(attention.log_sum_exp), tokens},
          .mask = {static_cast<int>(keys - tokens), static_cast<int>(window)},
          .group = static_cast<int>(attention.queries.size(1) / attention.keys.size(1)),
          .scale = attention.scale};
}

// Launches kernels with a block for each tile and head.
class TileLauncher {
 public:
  // Every document might be one token, so the list has room for a tile for each.
  TileLauncher(Context& context, const Attention& attention)
      : context_(context),
        attention_(attention),
        tokens_(attention.queries.size(0)),
        tiles_(take_workspace<ListedTile>(context, "attention.tiles", tokens_)) {}

  // Launches a kernel whose blocks each own a tile of queries, and read one KV head.
  template <class Kernel>
  void over_queries(Kernel kernel, Index slices = 1) {
    const Index group = kernel.problem.group;
    start(kernel, attention_.queries.size(1), group * key_heads_in_cache(1), slices);
  }

  // Launches a kernel whose blocks each own a tile of keys, and read the queries and d_out of that
  // KV head's query heads. `splits` blocks divide those heads between them.
  template <class Kernel>
  void over_keys(Kernel kernel, Index slices, Index splits = 1) {
    start(kernel, attention_.keys.size(1) * splits,
          key_heads_in_cache(kernel.problem.group) * splits, slices);
  }

 private:
  Index key_heads_in_cache(Index heads_read) const {
    constexpr Index kCacheBytes = Index{16} << 20;  // An A100's L2 is two halves of 20 MiB.
    const Tensor& keys = attention_.keys;
    const Index row_bytes = (keys.size(2) + attention_.values.size(2)) * size_of(keys.dtype());
    const Index bytes = std::max<Index>(heads_read * keys.size(0) * row_bytes, 1);
    return largest_divisor(keys.size(1), kCacheBytes / bytes);
  }

  template <class Kernel>
  void start(Kernel& kernel, Index heads, Index section_heads, Index slices) {
    const Tensor& offsets = attention_.documents.offsets;
    const Index documents = offsets.size(0) - 1;
    // Only the GPU knows the lengths, but each document has at most one tile that is not full.
    const Index most =
        std::min(tokens_, (tokens_ + documents * (Kernel::kRows - 1)) / Kernel::kRows);
    if (std::exchange(listed_rows_, Kernel::kRows) != Kernel::kRows) {
      launch(context_, {},
             ListTiles{pointer<Index>(offsets), documents, tokens_, Kernel::kRows,
                       static_cast<int>(most), tiles_, Gpu::of(context_).error_flag()});
    }
    if (heads == 0) return;
    kernel.schedule = {tiles_, static_cast<int>(section_heads)};
    launch(context_, {most * section_heads, heads / section_heads, slices}, kernel);
  }

  const Context& context_;
  const Attention& attention_;
  Index tokens_;
  ListedTile* tiles_;
  int listed_rows_ = 0;
};

Index plain_slices(const Heads& result) {
  return std::max<Index>(ceil_div(result.first.width, PlainTile::kColumns), 1);
}

// Calls `work` with the first shape that holds the heads, if there is one.
template <class... Shapes, class Work>
bool with_shape(ShapeList<Shapes...> /*shapes*/, const Problem& problem, Work work) {
  const auto attempt = [&]<class Instance>(Instance shape) {
    const bool fits = problem.keys.first.width <= Instance::kHeadDim &&
                      problem.values.first.width <= Instance::kValueDim;
    if (fits) work(shape);
    return fits;
  };
  return (attempt(Shapes{}) || ...);
}

bool suits_tensor_cores(const Context& context, std::initializer_list<Heads> inputs,
                        std::initializer_list<Heads> results) {
  const auto has_whole_packs = [](const Heads& heads) {
    return heads.first.is_aligned && heads.first.width % kPackElements == 0;
  };
  const auto is_tile_source = [&](const Heads& heads) {
    return has_whole_packs(heads) && heads.first.is_bf16 && heads.first.stride >= 0 &&
           heads.first.stride < Index{1} << 31;
  };
  return Gpu::of(context).fast().attention && std::ranges::all_of(inputs, is_tile_source) &&
         std::ranges::all_of(results, has_whole_packs);
}

void run_forward(Context& context, const Attention& attention) {
  const Problem problem = problem_of(attention);
  TileLauncher launcher(context, attention);
  const auto run_mma = [&]<class Instance>(Instance) {
    launcher.over_queries(MmaForward<Instance>{problem, {}});
  };
  if (suits_tensor_cores(context, {problem.queries, problem.keys, problem.values}, {problem.out}) &&
      with_shape(MmaShapes{}, problem, run_mma)) {
    return;
  }
  launcher.over_queries(PlainForward{{}, problem, {}}, plain_slices(problem.out));
}

// With few KV heads and tokens there are too few tiles of keys to fill a GPU, and a document's
// first tile keeps the rest waiting. Then several blocks split each group of query heads, and write
// partial sums ("shares") of dK and dV in f32. This many rows of them are 1,024 blocks, or 64 MiB,
// at a width of 128.
constexpr Index kMostShareRows = Index{1} << 16;
// Below so many tokens for each split, a block is too short to be worth splitting.
constexpr Index kTokensPerSplit = 128;

template <class Instance>
void run_mma_over_keys(Context& context, TileLauncher& launcher, const Problem& problem,
                       const Gradients& gradients, Index key_heads) {
  using Kernel = MmaKeyValueGradient<Instance>;
  const Index tokens = gradients.delta.tokens, rows = tokens * key_heads;
  if (problem.group == 0 || rows == 0) return;
  const Index splits =
      largest_divisor(problem.group, std::min(kMostShareRows / rows, tokens / kTokensPerSplit));
  // The workspace is taken with or without a split, so that fewer tokens never need more.
  const Index room = problem.group > 1 ? std::min(rows * problem.group, kMostShareRows) : 0;
  const auto shares_of = [&](const Heads& result) {
    const Index width = result.first.width;
    const Tensor shares =
        context.workspace().allocate("attention.shares", DType::f32, {room, width});
    if (splits == 1) return result;
    return heads_of(
        shares.slice(0, 0, rows * splits).reshaped({tokens, key_heads * splits, width}));
  };
  Gradients written = gradients;
  written.d_keys = shares_of(gradients.d_keys);
  written.d_values = shares_of(gradients.d_values);
  launcher.over_keys(Kernel{problem, written, static_cast<int>(problem.group / splits), {}},
                     Kernel::kSlices, splits);
  if (splits == 1) return;
  for (const auto& [shares, result] : {std::pair(written.d_keys, gradients.d_keys),
                                       std::pair(written.d_values, gradients.d_values)}) {
    launch_each(context, rows * result.first.width / kPackElements,
                AddShares{shares, result, static_cast<int>(key_heads), static_cast<int>(splits)});
  }
}

void run_backward(Context& context, const Attention& attention, const Tensor& d_out,
                  const AttentionHeads& results) {
  const Problem problem = problem_of(attention);
  const Index tokens = d_out.size(0), heads = d_out.size(1);
  const Gradients gradients{
      .d_out = heads_of(d_out),
      .d_queries = heads_of(results.queries),
      .d_keys = heads_of(results.keys),
      .d_values = heads_of(results.values),
      .delta = {take_workspace<float>(context, "attention.delta", heads * tokens), tokens}};
  launch(context, {ceil_div(tokens, Delta::kRows), heads},
         Delta{problem.out, gradients.d_out, gradients.delta});
  TileLauncher launcher(context, attention);
  const auto run_mma = [&]<class Instance>(Instance) {
    run_mma_over_keys<Instance>(context, launcher, problem, gradients, attention.keys.size(1));
    launcher.over_queries(MmaQueryGradient<Instance>{problem, gradients, {}});
  };
  if (suits_tensor_cores(context, {problem.queries, problem.keys, problem.values, gradients.d_out},
                         {gradients.d_queries, gradients.d_keys, gradients.d_values}) &&
      with_shape(MmaShapes{}, problem, run_mma)) {
    return;
  }
  launcher.over_keys(PlainKeyValueGradient<true>{{}, problem, gradients, {}},
                     plain_slices(gradients.d_keys));
  launcher.over_keys(PlainKeyValueGradient<false>{{}, problem, gradients, {}},
                     plain_slices(gradients.d_values));
  launcher.over_queries(PlainQueryGradient{{}, problem, gradients, {}},
                        plain_slices(gradients.d_queries));
}

}  // namespace
}  // namespace flash

void attention_forward(Context& context, const Attention& attention) {
  const Arena::Scope scope(context.workspace());
  flash::run_forward(context, attention);
}

void attention_backward(Context& context, const Attention& attention, const Tensor& d_out,
                        const AttentionHeads& gradients) {
  const Arena::Scope scope(context.workspace());
  flash::run_backward(context, attention, d_out, gradients);
}

}  // namespace turnout::cuda
