#include <cmath>

#include "backend/cpu/attention/decoding.h"
#include "backend/cpu/attention/tiles.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"

namespace turnout::cpu {

namespace {

// The online softmax: each query keeps its largest score so far, and sums that are relative to it.
class ForwardPass {
 public:
  ForwardPass(Context& context, const Attention& attention)
      : attention_(attention),
        t_(context, attention),
        packed_words_(t_.kernel.right_words(kTileQueries, t_.head_dim)) {
    const MicroKernel& kernel = t_.kernel;
    queries_ = worker_scratch(context, "queries", kPackedTiles * packed_words_);
    keys_ = worker_scratch(context, "keys", kernel.left_words(kBlockKeys, t_.head_dim));
    values_ = worker_scratch(context, "values", kernel.left_words(t_.value_dim, kBlockKeys));
    scores_ = worker_scratch(context, "scores", kBlockKeys * kTileStride);
    sums_ = worker_scratch(context, "sums", kPackedTiles * t_.value_dim * kTileStride);
  }

  void run(const Context& context) const {
    if (context.is_dry_run()) return;
    const std::vector<Part> parts = cut_into_parts(context.threads());
    parallel_for(context, std::ssize(parts) * t_.heads, [&](Index index, int worker) {
      const auto& [start, queries, cost] = parts[index / t_.heads];
      for (Index query = queries.first; query < queries.end; query += kPackedQueries) {
        attend({start, index % t_.heads, query, std::min(kPackedQueries, queries.end - query),
                worker});
      }
    });
  }

 private:
  // Some queries of the document that starts at token `start`. Each head of a part is a task.
  struct Part {
    Index start;
    Positions queries;
    double cost;
  };

  struct Task {
    Index document_start, head, first_query, queries;
    int worker;
  };

  // A task packs the keys and values that it sees, so parts are only as small as balance needs.
  std::vector<Part> cut_into_parts(int threads) const {
    const double most = t_.total_cost() / threads / 2;
    const auto cost_of = [&](Positions queries) { return t_.cost_of(queries); };
    std::vector<Part> parts;
    for (Index document = 0; document < t_.documents.count(); ++document) {
      for_each_range(t_.documents.rows(document), most, cost_of, [&](Positions some) {
        parts.push_back({t_.documents.first(document), some, cost_of(some)});
      });
    }
    std::ranges::sort(parts, std::greater{}, &Part::cost);
    return parts;
  }

  struct QueryTile {
    Index token, position;
    PackedRight queries;
    Tile sums;
    std::array<float, kTileQueries> largest, totals;
  };

  QueryTile begin(const Task& task, Index number) const {
    const Index query = task.first_query + number * kTileQueries;
    const Index count = std::min(kTileQueries, task.queries - number * kTileQueries);
    const Index token = task.document_start + query;
    const Operand queries = AttentionTiles::head_of(attention_.queries, token, task.head);
    AttentionTiles::prefetch_head(queries, count, t_.head_dim);
    QueryTile tile{token,
                   t_.cached + query,
                   t_.kernel.pack_right(queries, count, t_.head_dim,
                                        queries_.row<Word>(task.worker) + number * packed_words_),
                   {sums_.row<float>(task.worker) + number * t_.value_dim * kTileStride,
                    kTileStride, t_.value_dim, count},
                   {},
                   {}};
    // The maximum starts finite, because a window can hide a whole block of keys from a query.
    tile.largest.fill(-1e30F);
    clear(tile.sums.data, t_.value_dim * kTileStride);
    return tile;
  }

  void attend(const Task& task) const {
    const MicroKernel& kernel = t_.kernel;
    std::array<QueryTile, kPackedTiles> room;
    const auto tiles = std::span(room).first(ceil_div(task.queries, kTileQueries));
    for (Index number = 0; number < std::ssize(tiles); ++number)
      tiles[number] = begin(task, number);

    const Index end = tiles[0].position + task.queries;
    for (Index key = t_.first_block_seen_by(tiles[0].position); key < end; key += kBlockKeys) {
      const Index count = std::min(kBlockKeys, end - key);
      const auto block_of = [&](const Tensor& tensor) {
        return AttentionTiles::head_of(tensor, task.document_start + key, t_.kv_head(task.head));
      };
      AttentionTiles::prefetch_head(block_of(attention_.keys), count, t_.head_dim);
      const PackedLeft keys = kernel.pack_left(block_of(attention_.keys), count, t_.head_dim,
                                               keys_.row<Word>(task.worker));
      const PackedLeft values =
          kernel.pack_left(block_of(attention_.values).transposed(), t_.value_dim, count,
                           values_.row<Word>(task.worker));
      for (QueryTile& tile : tiles) {
        const ScoreTile scores =
            t_.tile(scores_.row<float>(task.worker), tile.position, tile.sums.columns, key, count);
        if (!t_.is_seen(scores)) continue;
        kernel.multiply(keys, tile.queries, kernel.words(t_.head_dim),
                        {scores.scores, kTileStride, scores.keys, scores.queries}, false);
        kernel.softmax_forward(scores, tile.largest.data(), tile.totals.data(), tile.sums);
        kernel.multiply(values, t_.by_query(scores.scores), kernel.words(scores.keys), tile.sums,
                        true);
      }
    }
    for (const QueryTile& tile : tiles) finish(task, tile);
  }

  void finish(const Task& task, const QueryTile& tile) const {
    const Operand out = AttentionTiles::head_of(attention_.out, tile.token, task.head);
    AttentionTiles::prefetch_head(out, tile.sums.columns, t_.value_dim);
    t_.simd.write_columns(tile.sums, tile.totals.data(), out);
    float* log_sum_exp = attention_.log_sum_exp.row<float>(task.head) + tile.token;
    for (Index i = 0; i < tile.sums.columns; ++i)
      log_sum_exp[i] = tile.largest[i] + std::log(tile.totals[i]);
  }

  const Attention& attention_;
  const AttentionTiles t_;
  const Index packed_words_;
  Tensor queries_, keys_, values_, scores_, sums_;
};

}  // namespace

void attention_forward(Context& context, const Attention& attention) {
  const Arena::Scope scope(context.workspace());
  if (context.is_decoding() && attention.queries.size(0) == 1)
    return attend_one_token(context, attention);
  ForwardPass(context, attention).run(context);
}

}  // namespace turnout::cpu
