#pragma once

#include <algorithm>

#include "backend/cpu/groups.h"
#include "backend/cpu/views.h"
#include "ops/attention.h"

// What attention's forward and backward passes share on the CPU. As in FlashAttention, scores exist
// a tile at a time, with an online softmax, and the backward pass recomputes them.
//
// A tile has one query in each vector lane, so the softmax sums nothing across lanes. The softmax
// writes probabilities directly in the next GEMM's packed layout, whose strides `by_key` and
// `by_query` must match.

namespace turnout::cpu {

/// The keys in a block. It is a multiple of every micro-kernel's strip, and of kTileQueries.
constexpr Index kBlockKeys = 192;
/// A worker packs this many queries at once, and then each block of keys that they see.
constexpr Index kPackedTiles = 8, kPackedQueries = kPackedTiles * kTileQueries;

/// Positions within a document.
struct Positions {
  Index first, end;

  Index count() const { return end - first; }
};

/// Cuts [0, length) between tiles, into ranges that cost at most `most` where they can.
template <class Cost, class Visit>
void for_each_range(Index length, double most, const Cost& cost_of, const Visit& visit) {
  for (Positions range{0, 0}; range.end < length;) {
    range = {range.end, std::min(range.end + kTileQueries, length)};
    while (range.end < length &&
           cost_of({range.first, std::min(range.end + kTileQueries, length)}) <= most)
      range.end = std::min(range.end + kTileQueries, length);
    visit(range);
  }
}

/// One call's sizes and views. Scores are [keys, queries], and sums over keys [width, queries].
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

  /// A head's rows are short and far apart, which defeats the hardware prefetcher.
  static void prefetch_head(const Operand& head, Index tokens, Index width) {
    for (Index token = 0; token < tokens; ++token) prefetch(head.line(token), width);
  }

  /// A tile of scores as the left operand of a GEMM that sums over the queries.
  static PackedLeft by_key(const Word* tile) {
    return {tile, kStripRows * kTileStride, kTileStride, 1};
  }
  /// A tile of scores as the right operand of a GEMM that sums over the keys.
  PackedRight by_query(const Word* tile) const { return {tile, kernel.panel_columns, kTileStride}; }

  /// The scores of `queries` queries from position `query` on, against the block of `keys` keys
  /// from `key` on. Keys after the last query are cut off.
  ScoreTile tile(float* scores, Index query, Index queries, Index key, Index keys) const {
    return {scores, std::min(keys, query + queries - key), queries, query - key, window, scale};
  }
  bool is_seen(const ScoreTile& tile) const {
    return tile.keys > 0 && tile.lead - (tile.keys - 1) < window;
  }

  /// Blocks start at multiples of kBlockKeys, so that no sum depends on how queries are shared out.
  Index first_block_seen_by(Index query) const {
    return std::max<Index>(query + 1 - window, 0) / kBlockKeys * kBlockKeys;
  }

  /// An estimate of one head's work for some of a document's queries, in scores.
  double cost_of(Positions queries) const {
    constexpr double kToPack = 96;  // A query's packing, and the masked half of its diagonal tile.
    const auto before = [&](Index query) {
      const auto all = static_cast<double>(cached + query);
      const double seen = std::min(all, static_cast<double>(window));
      return seen * (all - seen / 2) + kToPack * all;
    };
    return before(queries.end) - before(queries.first);
  }
  double total_cost() const {
    double cost = 0;
    for (Index document = 0; document < documents.count(); ++document)
      cost += cost_of({0, documents.rows(document)});
    return cost * static_cast<double>(heads);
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
