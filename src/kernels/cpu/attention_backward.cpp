#include "kernels/cpu/attention_tiles.h"
#include "kernels/cpu/parallel.h"

namespace turnout {

using namespace cpu;

namespace {

// A task is one query head of one document. It recomputes probabilities a tile at a time, and
// writes its own key and value gradients; heads that share keys are added up afterwards, in order.
class BackwardPass {
 public:
  BackwardPass(Context& context, const Attention& attention, const Tensor& d_out,
               const AttentionHeads& gradients)
      : attention_(attention), d_out_(d_out), gradients_(gradients), t_(context, attention) {
    require(t_.cached == 0, "attention over cached keys has no backward pass");
    check_rows("d_out", d_out, attention.out.shape());
    require(d_out.dtype() == attention.queries.dtype(), "d_out must have the type of queries");
    check_rows("d_queries", gradients.queries, attention.queries.shape());
    check_rows("d_keys", gradients.keys, attention.keys.shape());
    check_rows("d_values", gradients.values, attention.values.shape());

    const MicroKernel& kernel = t_.kernel;
    const Index longest = attention.documents.longest;
    const Shape per_head{t_.heads, t_.tokens, t_.sum_stride};
    d_keys_ = context.workspace().allocate("attention.d_keys", DType::f32, per_head);
    d_values_ = context.workspace().allocate("attention.d_values", DType::f32, per_head);
    d_queries_ = worker_scratch(context, "d_queries", longest * t_.sum_stride);
    offsets_ = worker_scratch(context, "offsets", longest);
    keys_ = worker_scratch(context, "keys", kernel.right_words(t_.key_block, t_.head_dim));
    values_ = worker_scratch(context, "values", kernel.right_words(t_.key_block, t_.value_dim));
    key_rows_ = worker_scratch(context, "key rows", kernel.right_words(t_.head_dim, t_.key_block));
    right_ = worker_scratch(context, "right", kernel.right_words(t_.widest, t_.query_block));
    left_ = worker_scratch(
        context, "left",
        std::max(kernel.left_words(t_.key_block, t_.query_block),
                 kernel.left_words(t_.query_block, std::max(t_.key_block, t_.widest))));
    tiles_ = worker_scratch(context, "tiles", 4 * t_.query_block * t_.score_stride);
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

  struct KeyBlock {
    Index first, count;
    PackedRight keys, values, key_rows;
  };

  void differentiate(const Task& task) const {
    for (Index query = 0; query < task.length; ++query) {
      offsets_.row<float>(task.worker)[query] =
          t_.simd.dot(task.queries_of(d_out_, query).start,
                      task.queries_of(attention_.out, query).start, t_.value_dim);
    }
    clear(d_queries_.row<float>(task.worker), task.length * t_.sum_stride);
    for (Index key = 0; key < task.length; key += t_.key_block) {
      const KeyBlock block = pack(task, key);
      for (const Tensor* sums : {&d_keys_, &d_values_}) {
        clear(key_sums(*sums, task, key), block.count * t_.sum_stride);
      }
      const Index end = std::min(task.length, key + block.count - 1 + t_.window);
      for (Index query = key; query < end; query += t_.query_block) {
        add_tile(task, block, query);
      }
    }
    for (Index query = 0; query < task.length; ++query) {
      t_.simd.scale(d_queries_.row<float>(task.worker) + query * t_.sum_stride, 1,
                    task.queries_of(gradients_.queries, query).start, t_.head_dim, false);
    }
  }

  KeyBlock pack(const Task& task, Index key) const {
    const Index count = std::min(t_.key_block, task.length - key);
    const Index head = t_.kv_head(task.head);
    const Operand keys = AttentionTiles::head_of(attention_.keys, task.start + key, head);
    const Operand values = AttentionTiles::head_of(attention_.values, task.start + key, head);
    const auto pack_right = t_.kernel.pack_right;
    return {key, count, pack_right(keys, count, t_.head_dim, keys_.row<Word>(task.worker)),
            pack_right(values, count, t_.value_dim, values_.row<Word>(task.worker)),
            pack_right(keys.transposed(), t_.head_dim, count, key_rows_.row<Word>(task.worker))};
  }

  float* key_sums(const Tensor& per_head, const Task& task, Index key) const {
    return per_head.row<float>(task.head) + (task.start + key) * t_.sum_stride;
  }

  void add_tile(const Task& task, const KeyBlock& block, Index query) const {
    const MicroKernel& kernel = t_.kernel;
    const Index rows = std::min(t_.query_block, task.length - query);
    const Index visible = query - block.first + 1;
    const Index keys = std::min(block.count, visible + rows - 1);
    const Operand queries = task.queries_of(attention_.queries, query);
    const Operand d_out = task.queries_of(d_out_, query);
    auto* left = left_.row<Word>(task.worker);
    const Tile scores{tiles_.row<float>(task.worker), t_.score_stride, rows, keys};
    const Tile d_probabilities{scores.row(t_.query_block), t_.score_stride, rows, keys};
    // In f32 these overwrite what they are made from, which keeps the tile in a smaller cache.
    const Index apart = kernel.depth_per_word == 2 ? 2 * t_.query_block : 0;
    const Operand probabilities = t_.probability_tile(scores.row(apart));
    const Operand d_scores = t_.probability_tile(d_probabilities.row(apart));

    kernel.multiply(kernel.pack_left(queries, rows, t_.head_dim, left), block.keys,
                    kernel.words(t_.head_dim), scores, false);
    kernel.multiply(kernel.pack_left(d_out, rows, t_.value_dim, left), block.values,
                    kernel.words(t_.value_dim), d_probabilities, false);
    const float* log_sum_exp = attention_.log_sum_exp.row<float>(task.head) + task.start + query;
    for (Index i = 0; i < rows; ++i) {
      const Index padded = t_.mask(scores.row(i), visible + i, keys);
      t_.simd.softmax_backward(scores.row(i), d_probabilities.row(i), t_.scale, log_sum_exp[i],
                               offsets_.row<float>(task.worker)[query + i], probabilities.line(i),
                               d_scores.line(i), padded);
    }

    const Tile d_queries{d_queries_.row<float>(task.worker) + query * t_.sum_stride, t_.sum_stride,
                         rows, t_.head_dim};
    kernel.multiply(t_.tile_as_left(d_scores, rows, keys, left), block.key_rows, kernel.words(keys),
                    d_queries, true);
    const auto add_to_keys = [&](const Operand& tile, const Operand& by_query, const Tensor& sums,
                                 Index width) {
      kernel.multiply(
          t_.tile_as_left(tile.transposed(), keys, rows, left),
          kernel.pack_right(by_query.transposed(), width, rows, right_.row<Word>(task.worker)),
          kernel.words(rows), {key_sums(sums, task, block.first), t_.sum_stride, keys, width},
          true);
    };
    add_to_keys(probabilities, d_out, d_values_, t_.value_dim);
    add_to_keys(d_scores, queries, d_keys_, t_.head_dim);
  }

  void add_shared_heads(const Tensor& per_head, Index token, const Tensor& out) const {
    const Index sharing = t_.heads / t_.kv_heads;
    const auto part = [&](Index head) { return per_head.row<float>(head) + token * t_.sum_stride; };
    for (Index kv_head = 0; kv_head < t_.kv_heads; ++kv_head) {
      float* sum = part(kv_head * sharing);
      for (Index i = 1; i < sharing; ++i) {
        t_.simd.scale(part(kv_head * sharing + i), 1, sum, out.size(2), true);
      }
      t_.simd.scale(sum, 1, AttentionTiles::head_of(out, token, kv_head).start, out.size(2), false);
    }
  }

  const Attention& attention_;
  const Tensor& d_out_;
  const AttentionHeads& gradients_;
  const AttentionTiles t_;
  Tensor d_keys_, d_values_;  // [heads, tokens, sum_stride]
  Tensor d_queries_, offsets_, keys_, values_, key_rows_, right_, left_, tiles_;
};

}  // namespace

void attention_backward(Context& context, const Attention& attention, const Tensor& d_out,
                        const AttentionHeads& gradients) {
  const Arena::Scope scope(context.workspace());
  BackwardPass(context, attention, d_out, gradients).run(context);
}

}  // namespace turnout
