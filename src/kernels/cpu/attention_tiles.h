#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/attention.h"
#include "kernels/cpu/groups.h"
#include "kernels/cpu/views.h"

// What attention's forward and backward passes share: checks, block sizes, and small products.

namespace turnout::cpu {

class AttentionTiles {
 public:
  AttentionTiles(const Context& context, const Attention& attention)
      : simd(context.simd()),
        kernel(simd.micro_kernel(is_bf16(attention.queries))),
        tokens(attention.queries.size(0)),
        cached(attention.keys.size(0) - tokens),
        heads(attention.queries.size(1)),
        kv_heads(attention.keys.size(1)),
        head_dim(attention.queries.size(2)),
        value_dim(attention.values.size(2)),
        widest(std::max(head_dim, value_dim)),
        sum_stride(round_up(widest, kMostLanes)),
        window(attention.window > 0 ? attention.window : cached + tokens),
        // Short blocks waste less above the diagonal; long ones reload the keys' sums less often.
        query_block(attention.documents.longest > 256 ? 48 : 24),
        // Three packed blocks and two of sums stay in the second-level cache.
        key_block(std::clamp<Index>(round_up(16384 / (widest + 1), 64), 64, 512)),
        score_stride(key_block + kMostLanes),
        scale(attention.scale),
        documents(context, attention.documents.offsets, tokens) {
    check(context, attention);
  }

  Index kv_head(Index head) const { return head / (heads / kv_heads); }

  /// One head of [tokens, heads, head_dim], indexed by (token, element), from `token` on.
  static Operand head_of(const Tensor& tensor, Index token, Index head) {
    return {row_of(tensor, token) + head * tensor.stride(1), tensor.stride(0), true};
  }

  /// Room for a tile of probabilities, in the type that the micro-kernel multiplies. Rounding them
  /// to bf16 would gain nothing where there is no bf16 instruction.
  Operand probability_tile(float* memory) const {
    return {{memory, kernel.depth_per_word == 2 ? DType::bf16 : DType::f32}, score_stride, true};
  }

  /// A tile that is already in cache, and in the micro-kernel's type, needs no packing.
  PackedLeft tile_as_left(const Operand& tile, Index rows, Index depth, Word* buffer) const {
    if (tile.start.is_bf16) return kernel.pack_left(tile, rows, depth, buffer);
    const Index row_stride = tile.lines_run_along_depth ? tile.line_stride : 1;
    return {static_cast<Word*>(tile.start.data), kStripRows * row_stride, row_stride,
            tile.lines_run_along_depth ? 1 : tile.line_stride};
  }

  /// Hides a row's scores from `visible` on, up to a whole number of vectors, which it returns; and
  /// those before the window.
  Index mask(float* scores, Index visible, Index keys) const {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    const Index padded = round_up(keys, kMostLanes);
    std::fill_n(scores, std::clamp<Index>(visible - window, 0, keys), kHidden);
    std::fill(scores + std::clamp<Index>(visible, 0, keys), scores + padded, kHidden);
    return padded;
  }

  const Simd& simd;
  const MicroKernel& kernel;
  const Index tokens, cached, heads, kv_heads, head_dim, value_dim, widest, sum_stride, window;
  const Index query_block, key_block, score_stride;
  const float scale;
  const Groups documents;

 private:
  void check(const Context& context, const Attention& attention) const {
    check_rows("queries", attention.queries, {tokens, heads, head_dim});
    check_rows("keys", attention.keys, {cached + tokens, kv_heads, head_dim});
    check_rows("values", attention.values, attention.keys.shape().with(2, value_dim));
    check_rows("out", attention.out, {tokens, heads, value_dim});
    require(scale > 0 && attention.window >= 0, "scale must be positive, and window not negative");
    check_dense("log_sum_exp", attention.log_sum_exp, DType::f32, {heads, tokens});
    const DType dtype = attention.queries.dtype();
    require(attention.keys.dtype() == dtype && attention.values.dtype() == dtype,
            "queries, keys and values must have one type");
    require(kv_heads > 0 && heads % kv_heads == 0, "{} heads cannot share {} key heads evenly",
            heads, kv_heads);
    require(cached == 0 || (cached > 0 && documents.count() == 1),
            "keys must match queries row for row, unless they are one document's cache");
    if (context.device() == Device::none) return;
    require(documents.end() == tokens, "documents cover {} of {} tokens", documents.end(), tokens);
    for (Index document = 0; document < documents.count(); ++document) {
      require(documents.rows(document) <= attention.documents.longest,
              "document {} is longer than `longest`", document);
    }
  }
};

}  // namespace turnout::cpu
