#include "backend/cpu/attention/tiles.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"

namespace turnout::cpu {

namespace {

// A task is one query head of one document, so at most documents × heads threads are busy. It
// recomputes probabilities a tile at a time, and writes its own dK and dV; query heads that share a
// KV head are added up afterwards, in order. Each thread packs its whole document's queries, which
// takes 13 to 21 bytes for each token and each element of a head.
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
    const Index tiles = ceil_div(attention.documents.longest, kTileQueries);
    packed_ = worker_scratch(context, "queries", tiles * 4 * packed_words_);
    d_queries_ = worker_scratch(context, "d_queries", tiles * t_.head_dim * kTileStride);
    keys_ = worker_scratch(context, "keys", kernel.left_words(kBlockKeys, t_.head_dim));
    values_ = worker_scratch(context, "values", kernel.left_words(kBlockKeys, t_.value_dim));
    key_columns_ =
        worker_scratch(context, "key columns", kernel.left_words(t_.head_dim, kBlockKeys));
    scores_ = worker_scratch(context, "scores", 3 * kBlockKeys * kTileStride);
  }

  void run(const Context& context) const {
    parallel_for(context, t_.documents.count() * t_.heads, [&](Index index, int worker) {
      const Index document = index / t_.heads;
      differentiate(
          {t_.documents.first(document), t_.documents.rows(document), index % t_.heads, worker});
    });
    parallel_rows(context, {t_.tokens, t_.heads * t_.head_dim}, [&](Index token, Index, int) {
      add_shared_heads(d_keys_, token, gradients_.keys);
      add_shared_heads(d_values_, token, gradients_.values);
    });
  }

 private:
  struct Task {
    Index start, length, head;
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

  void differentiate(const Task& task) const {
    std::vector<QueryTile> tiles;
    tiles.reserve(ceil_div(task.length, kTileQueries));
    for (Index query = 0; query < task.length; query += kTileQueries)
      tiles.push_back(pack_queries(task, query));
    for (Index key = 0; key < task.length; key += kBlockKeys) {
      const KeyBlock block = pack_keys(task, key);
      for (const Tensor* sums : {&d_keys_, &d_values_}) {
        clear(key_sums(*sums, task, key), block.count * t_.sum_stride);
      }
      for (const QueryTile& tile : tiles) add_tile(task, block, tile);
    }
    for (const QueryTile& tile : tiles) {
      const Operand out = task.queries_of(gradients_.queries, tile.first);
      AttentionTiles::prefetch_head(out, tile.d_queries.columns, t_.head_dim);
      t_.simd.write_columns(tile.d_queries, nullptr, out);
    }
  }

  QueryTile pack_queries(const Task& task, Index first) const {
    const Index number = first / kTileQueries, count = std::min(kTileQueries, task.length - first);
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
    QueryTile tile{
        .first = first,
        .queries = {},
        .d_out = {},
        .query_rows = pack(0, queries.transposed(), t_.head_dim, count),
        .d_out_rows = pack(1, d_out.transposed(), t_.value_dim, count),
        .d_queries = {d_queries_.row<float>(task.worker) + number * t_.head_dim * kTileStride,
                      kTileStride, t_.head_dim, count},
        .offsets = {}};
    tile.queries = pack(2, queries, count, t_.head_dim);
    tile.d_out = pack(3, d_out, count, t_.value_dim);
    clear(tile.d_queries.data, t_.head_dim * kTileStride);

    for (Index i = 0; i < count; ++i)
      tile.offsets[i] = t_.simd.dot(d_out.line(i), out.line(i), t_.value_dim);
    return tile;
  }

  KeyBlock pack_keys(const Task& task, Index key) const {
    const Index count = std::min(kBlockKeys, task.length - key);
    const Index head = t_.kv_head(task.head);
    const Operand keys = AttentionTiles::head_of(attention_.keys, task.start + key, head);
    const Operand values = AttentionTiles::head_of(attention_.values, task.start + key, head);
    AttentionTiles::prefetch_head(values, count, t_.value_dim);
    const auto pack_left = t_.kernel.pack_left;
    return {key, count, pack_left(keys, count, t_.head_dim, keys_.row<Word>(task.worker)),
            pack_left(values, count, t_.value_dim, values_.row<Word>(task.worker)),
            pack_left(keys.transposed(), t_.head_dim, count, key_columns_.row<Word>(task.worker))};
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
    kernel.multiply(block.key_columns, t_.by_query(d_scores_by_query), kernel.words(keys),
                    tile.d_queries, true);
    kernel.multiply(AttentionTiles::by_key(d_scores), tile.query_rows, kernel.words(queries),
                    {key_sums(d_keys_, task, block.first), t_.sum_stride, keys, t_.head_dim}, true);
    kernel.multiply(AttentionTiles::by_key(probabilities), tile.d_out_rows, kernel.words(queries),
                    {key_sums(d_values_, task, block.first), t_.sum_stride, keys, t_.value_dim},
                    true);
  }

  void add_shared_heads(const Tensor& per_head, Index token, const Tensor& out) const {
    const Index sharing = t_.heads / t_.kv_heads;
    const Operand heads{per_head.row<float>(0) + token * t_.sum_stride, per_head.stride(0)};
    for (Index kv_head = 0; kv_head < t_.kv_heads; ++kv_head) {
      const Operand shared = heads.from(kv_head * sharing, 0);

      t_.simd.sum_lines(shared, sharers_, {}, AttentionTiles::head_of(out, token, kv_head).start,
                        out.size(2), false);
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
