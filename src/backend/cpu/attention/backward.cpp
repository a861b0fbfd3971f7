#include <atomic>

#include "backend/cpu/attention/tiles.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"

namespace turnout::cpu {

namespace {

// A task is one query head of one document. It recomputes probabilities a tile at a time, and
// writes its own dK and dV; the last to finish of the query heads that share a KV head adds them
// up, in order.
//
// dQ sums over keys, and dK and dV over queries, so such a task cannot be divided as it is. One
// that would keep the other threads waiting becomes tasks of two kinds: ranges of queries for dQ,
// and ranges of keys for dK and dV. Both recompute the probabilities, which makes seven GEMMs of
// five, but every sum keeps its order, and so its bits.
class BackwardPass {
 public:
  BackwardPass(Context& context, const Attention& attention, const Tensor& d_out,
               const AttentionHeads& gradients)
      : attention_(attention),
        d_out_(d_out),
        gradients_(gradients),
        t_(context, attention),
        packed_words_(std::max(t_.kernel.right_words(kTileQueries, t_.widest),
                               t_.kernel.right_words(t_.widest, kTileQueries))) {
    const MicroKernel& kernel = t_.kernel;
    const Shape per_head{t_.heads, t_.tokens, t_.sum_stride};
    d_keys_ = context.workspace().allocate("attention.d_keys", DType::f32, per_head);
    d_values_ = context.workspace().allocate("attention.d_values", DType::f32, per_head);
    for (Index i = 0; i < t_.heads / t_.kv_heads; ++i) sharers_.push_back(i);
    packed_ = worker_scratch(context, "queries", kPackedTiles * 4 * packed_words_);
    d_queries_ = worker_scratch(context, "d_queries", kPackedTiles * t_.head_dim * kTileStride);
    keys_ = worker_scratch(context, "keys", kernel.left_words(kBlockKeys, t_.head_dim));
    values_ = worker_scratch(context, "values", kernel.left_words(kBlockKeys, t_.value_dim));
    key_columns_ =
        worker_scratch(context, "key columns", kernel.left_words(t_.head_dim, kBlockKeys));
    scores_ = worker_scratch(context, "scores", 3 * kBlockKeys * kTileStride);
  }

  void run(const Context& context) const {
    if (context.is_dry_run()) return;
    const std::vector<Part> parts = cut_into_parts(context.threads());
    const Index sharing = std::ssize(sharers_);
    std::vector<std::atomic<Index>> finished(parts.size() * t_.kv_heads);
    parallel_for(context, std::ssize(parts) * t_.heads, [&](Index index, int worker) {
      const Task task{parts[index / t_.heads], index % t_.heads, worker};
      differentiate(task);
      if (!task.has_d_keys || ++finished[index / sharing] < sharing) return;
      add_shared_heads(d_keys_, task, gradients_.keys);
      add_shared_heads(d_values_, task, gradients_.values);
    });
  }

 private:
  // A rectangle of the scores of the document that starts at token `start`.
  struct Part {
    Index start;
    Positions queries, keys;
    bool has_d_queries, has_d_keys;
    double cost;
  };

  struct Task : Part {
    Index head;
    int worker;

    Operand queries_of(const Tensor& tensor, Index query) const {
      return AttentionTiles::head_of(tensor, start + query, head);
    }
  };

  // A tile of queries and d_out. Each is packed twice: for the GEMM that sums over the head's
  // width, and for the one that sums over the queries.
  struct QueryTile {
    Index first;
    PackedRight queries, d_out, query_rows, d_out_rows;
    Tile d_queries;
    std::array<float, kTileQueries> offsets;
  };

  struct KeyBlock {
    Index first, count;
    PackedLeft keys, values, key_columns;
  };

  std::vector<Part> cut_into_parts(int threads) const {
    // What each kind of part costs, beside one that computes all three gradients.
    constexpr double kForQueries = 0.65, kForKeys = 0.85;
    const double share = t_.total_cost() / threads;
    std::vector<Part> parts;
    for (Index document = 0; document < t_.documents.count(); ++document) {
      const Index start = t_.documents.first(document);
      const Positions all{0, t_.documents.rows(document)};
      const double cost = t_.cost_of(all);
      if (cost <= (kForQueries + kForKeys) * share || all.end <= kTileQueries) {
        if (all.end > 0) parts.push_back({start, all, all, true, true, cost});
        continue;
      }
      // By symmetry, a range of keys costs what the range of queries does that mirrors it.
      const auto cost_of_keys = [&](Positions keys) {
        return kForKeys * t_.cost_of({all.end - keys.end, all.end - keys.first});
      };
      const auto cost_of_queries = [&](Positions some) { return kForQueries * t_.cost_of(some); };
      for_each_range(all.end, share / 2, cost_of_keys, [&](Positions keys) {
        const Positions seeing{keys.first,
                               std::min(all.end, round_up(keys.end + t_.window - 1, kTileQueries))};
        parts.push_back({start, seeing, keys, false, true, cost_of_keys(keys)});
      });
      for_each_range(all.end, share / 2, cost_of_queries, [&](Positions queries) {
        parts.push_back({start, queries, all, true, false, cost_of_queries(queries)});
      });
    }
    std::ranges::sort(parts, std::greater{}, &Part::cost);
    return parts;
  }

  void differentiate(const Task& task) const {
    for (const Tensor* sums : {&d_keys_, &d_values_}) {
      if (task.has_d_keys)
        clear(key_sums(*sums, task, task.keys.first), task.keys.count() * t_.sum_stride);
    }
    for (Index query = task.queries.first; query < task.queries.end; query += kPackedQueries)
      add_queries(task, {query, std::min(query + kPackedQueries, task.queries.end)});
  }

  void add_queries(const Task& task, Positions queries) const {
    std::array<QueryTile, kPackedTiles> room;
    const auto tiles = std::span(room).first(ceil_div(queries.count(), kTileQueries));
    for (Index number = 0; number < std::ssize(tiles); ++number)
      tiles[number] = pack_queries(task, queries, number);
    const Index end = std::min(task.keys.end, queries.end);
    for (Index key = std::max(task.keys.first, t_.first_block_seen_by(queries.first)); key < end;
         key += kBlockKeys) {
      const KeyBlock block = pack_keys(task, key, std::min(kBlockKeys, end - key));
      for (const QueryTile& tile : tiles) add_tile(task, block, tile);
    }
    if (!task.has_d_queries) return;
    for (const QueryTile& tile : tiles) {
      const Operand out = task.queries_of(gradients_.queries, tile.first);
      AttentionTiles::prefetch_head(out, tile.d_queries.columns, t_.head_dim);
      t_.simd.write_columns(tile.d_queries, nullptr, out);
    }
  }

  QueryTile pack_queries(const Task& task, Positions packed, Index number) const {
    const Index first = packed.first + number * kTileQueries;
    const Index count = std::min(kTileQueries, packed.end - first);
    const Operand queries = task.queries_of(attention_.queries, first),
                  d_out = task.queries_of(d_out_, first);
    const Operand out = task.queries_of(attention_.out, first);
    AttentionTiles::prefetch_head(queries, count, t_.head_dim);
    for (const Operand& rows : {d_out, out})
      AttentionTiles::prefetch_head(rows, count, t_.value_dim);
    const auto pack = [&](int which, const Operand& source, Index columns, Index depth) {
      return t_.kernel.pack_right(
          source, columns, depth,
          packed_.row<Word>(task.worker) + (4 * number + which) * packed_words_);
    };
    QueryTile tile{};
    tile.first = first;
    tile.d_queries = {d_queries_.row<float>(task.worker) + number * t_.head_dim * kTileStride,
                      kTileStride, t_.head_dim, count};
    if (task.has_d_queries) clear(tile.d_queries.data, t_.head_dim * kTileStride);
    if (task.has_d_keys) {
      tile.query_rows = pack(0, queries.transposed(), t_.head_dim, count);
      tile.d_out_rows = pack(1, d_out.transposed(), t_.value_dim, count);
    }
    tile.queries = pack(2, queries, count, t_.head_dim);
    tile.d_out = pack(3, d_out, count, t_.value_dim);
    for (Index i = 0; i < count; ++i)
      tile.offsets[i] = t_.simd.dot(d_out.line(i), out.line(i), t_.value_dim);
    return tile;
  }

  KeyBlock pack_keys(const Task& task, Index key, Index count) const {
    const Index head = t_.kv_head(task.head);
    const Operand keys = AttentionTiles::head_of(attention_.keys, task.start + key, head);
    const Operand values = AttentionTiles::head_of(attention_.values, task.start + key, head);
    AttentionTiles::prefetch_head(values, count, t_.value_dim);
    const auto pack_left = t_.kernel.pack_left;
    KeyBlock block{key,
                   count,
                   pack_left(keys, count, t_.head_dim, keys_.row<Word>(task.worker)),
                   pack_left(values, count, t_.value_dim, values_.row<Word>(task.worker)),
                   {}};
    if (task.has_d_queries) {
      block.key_columns =
          pack_left(keys.transposed(), t_.head_dim, count, key_columns_.row<Word>(task.worker));
    }
    return block;
  }

  float* key_sums(const Tensor& per_head, const Task& task, Index key) const {
    return per_head.row<float>(task.head) + (task.start + key) * t_.sum_stride;
  }

  void add_tile(const Task& task, const KeyBlock& block, const QueryTile& tile) const {
    const MicroKernel& kernel = t_.kernel;
    auto* probabilities = scores_.row<float>(task.worker);
    float* d_scores = probabilities + kBlockKeys * kTileStride;
    // In f32 one layout serves as either operand of a GEMM, so dS needs no second copy.
    Word* d_scores_by_query =
        kernel.depth_per_word == 2 ? d_scores + kBlockKeys * kTileStride : d_scores;
    const ScoreTile scores =
        t_.tile(probabilities, tile.first, tile.d_queries.columns, block.first, block.count);
    if (!t_.is_seen(scores)) return;
    const Index keys = scores.keys, queries = scores.queries;

    kernel.multiply(block.keys, tile.queries, kernel.words(t_.head_dim),
                    {probabilities, kTileStride, keys, queries}, false);
    kernel.multiply(block.values, tile.d_out, kernel.words(t_.value_dim),
                    {d_scores, kTileStride, keys, queries}, false);
    kernel.softmax_backward(scores, d_scores,
                            attention_.log_sum_exp.row<float>(task.head) + task.start + tile.first,
                            tile.offsets.data(), d_scores_by_query);
    if (task.has_d_queries) {
      kernel.multiply(block.key_columns, t_.by_query(d_scores_by_query), kernel.words(keys),
                      tile.d_queries, true);
    }
    if (!task.has_d_keys) return;
    kernel.multiply(AttentionTiles::by_key(d_scores), tile.query_rows, kernel.words(queries),
                    {key_sums(d_keys_, task, block.first), t_.sum_stride, keys, t_.head_dim}, true);
    kernel.multiply(AttentionTiles::by_key(probabilities), tile.d_out_rows, kernel.words(queries),
                    {key_sums(d_values_, task, block.first), t_.sum_stride, keys, t_.value_dim},
                    true);
  }

  void add_shared_heads(const Tensor& per_head, const Task& task, const Tensor& out) const {
    const Index kv_head = t_.kv_head(task.head), width = out.size(2);
    const Operand heads{per_head.row<float>(kv_head * std::ssize(sharers_)), per_head.stride(0)};
    const Index first = task.start + task.keys.first;
    const Operand rows = AttentionTiles::head_of(out, first, kv_head);
    for (Index i = 0; i < task.keys.count(); ++i) {
      if (i + kStripRows < task.keys.count()) prefetch(rows.line(i + kStripRows), width);
      t_.simd.sum_lines(heads.from(0, (first + i) * t_.sum_stride), sharers_, {}, rows.line(i),
                        width, false);
    }
  }

  const Attention& attention_;
  const Tensor& d_out_;
  const AttentionHeads& gradients_;
  const AttentionTiles t_;
  const Index packed_words_;
  std::vector<Index> sharers_;  // 0, 1, … for the query heads of one KV head.
  Tensor d_keys_, d_values_;    // [heads, tokens, sum_stride]
  Tensor packed_, d_queries_, keys_, values_, key_columns_, scores_;
};

}  // namespace

void attention_backward(Context& context, const Attention& attention, const Tensor& d_out,
                        const AttentionHeads& gradients) {
  const Arena::Scope scope(context.workspace());
  BackwardPass(context, attention, d_out, gradients).run(context);
}

}  // namespace turnout::cpu
