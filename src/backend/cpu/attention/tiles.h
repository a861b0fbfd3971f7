#pragma once

#include <algorithm>

#include "backend/cpu/groups.h"
#include "backend/cpu/views.h"
#include "ops/attention.h"

// What attention's forward and backward passes share: block sizes, and small products.

namespace turnout::cpu {

/// A whole number of strips, and of tiles of queries.
constexpr Index kBlockKeys = 192;

/// Scores have a row for each key and a column for each query, and so do sums over keys.
class AttentionTiles {
 public:
  AttentionTiles(const Context& context, const Attention& attention)
      : simd(simd_of(context)),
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
        scale(attention.scale),
        documents(context, attention.documents.offsets, tokens) {
    check(context, attention);
  }

  Index kv_head(Index head) const { return head / (heads / kv_heads); }

  /// One head of [tokens, heads, head_dim], indexed by (token, element), from `token` on.
  static Operand head_of(const Tensor& tensor, Index token, Index head) {
    return {row_of(tensor, token) + head * tensor.stride(1), tensor.stride(0), true};
  }

  /// A head's rows are short and far apart, so the hardware does not see them coming.
  static void prefetch_head(const Operand& head, Index tokens, Index width) {
    for (Index token = 0; token < tokens; ++token) prefetch(head.line(token), width);
  }

  /// A tile whose words run along the queries.
  static PackedLeft by_key(const Word* tile) {
    return {tile, kStripRows * kTileStride, kTileStride, 1};
  }
  /// A tile whose words run along the keys.
  PackedRight by_query(const Word* tile) const { return {tile, kernel.panel_columns, kTileStride}; }

  /// The tile of `queries` from position `query` on, with those of a block of keys that they can
  /// see.
  ScoreTile tile(float* scores, Index query, Index queries, Index key, Index keys) const {
    return {scores, std::min(keys, query + queries - key), queries, query - key, window, scale};
  }
  bool is_seen(const ScoreTile& tile) const {
    return tile.keys > 0 && tile.lead - (tile.keys - 1) < window;
  }

  const Simd& simd;
  const MicroKernel& kernel;
  const Index tokens, cached, heads, kv_heads, head_dim, value_dim, widest, sum_stride, window;

  const float scale;
  const Groups documents;

 private:
  void check(const Context& context, const Attention& attention) const {
    if (context.is_dry_run()) return;
    require(documents.end() == tokens, "documents cover {} of {} tokens", documents.end(), tokens);
    for (Index document = 0; document < documents.count(); ++document) {
      require(documents.rows(document) <= attention.documents.longest,
              "document {} is longer than `longest`", document);
    }
  }
};

}  // namespace turnout::cpu
