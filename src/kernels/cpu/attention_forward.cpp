#include "kernels/cpu/attention_tiles.h"
#include "kernels/cpu/parallel.h"

namespace turnout {

using namespace cpu;

namespace {

// Queries in one task. Each task packs the keys that it sees, so fewer would repeat more of that.
constexpr Index kTaskQueries = 528;

// The online softmax: each query keeps its largest score so far, and sums that are relative to it.
class ForwardPass {
 public:
  ForwardPass(Context& context, const Attention& attention)
      : attention_(attention), t_(context, attention) {
    const MicroKernel& kernel = t_.kernel;
    keys_ = worker_scratch(context, "keys", kernel.right_words(t_.key_block, t_.head_dim));
    values_ = worker_scratch(context, "values", kernel.right_words(t_.value_dim, t_.key_block));
    left_ = worker_scratch(context, "left",
                           kernel.left_words(t_.query_block, std::max(t_.key_block, t_.head_dim)));
    scores_ = worker_scratch(context, "scores", 2 * t_.query_block * t_.score_stride);
    sums_ = worker_scratch(context, "sums", kTaskQueries * t_.sum_stride);
    largest_ = worker_scratch(context, "largest", kTaskQueries);
    totals_ = worker_scratch(context, "totals", kTaskQueries);
  }

  void run(const Context& context) const {
    const Index parts = ceil_div(attention_.documents.longest, kTaskQueries);
    const Index per_part = t_.documents.count() * t_.heads;
    parallel_for(context, parts * per_part, [&](Index index, int worker) {
      const Index document = index % per_part / t_.heads;
      const Index query = (parts - 1 - index / per_part) * kTaskQueries;  // The costliest first.
      const Index queries = std::min(kTaskQueries, t_.documents.rows(document) - query);
      if (queries <= 0) return;
      attend({t_.documents.first(document), index % t_.heads, query, queries, worker});
    });
  }

 private:
  struct Task {
    Index document_start, head, first_query, queries;
    int worker;
  };

  void attend(const Task& task) const {
    const Index first_position = t_.cached + task.first_query;
    const Index all_keys = first_position + task.queries;
    clear(sums_.row<float>(task.worker), task.queries * t_.sum_stride);
    clear(totals_.row<float>(task.worker), task.queries);
    // Finite, because a window can hide a whole row of a tile.
    std::fill_n(largest_.row<float>(task.worker), task.queries, -1e30F);
    for (Index key = std::max<Index>(first_position + 1 - t_.window, 0); key < all_keys;
         key += t_.key_block) {
      const Index keys = std::min(t_.key_block, all_keys - key);
      const auto block_of = [&](const Tensor& tensor) {
        return AttentionTiles::head_of(tensor, task.document_start + key, t_.kv_head(task.head));
      };
      const PackedRight packed_keys = t_.kernel.pack_right(
          block_of(attention_.keys), keys, t_.head_dim, keys_.row<Word>(task.worker));
      const PackedRight packed_values =
          t_.kernel.pack_right(block_of(attention_.values).transposed(), t_.value_dim, keys,
                               values_.row<Word>(task.worker));
      const Index end = std::min(task.queries, key + keys - 1 + t_.window - first_position);
      for (Index at = std::max<Index>(key - first_position, 0); at < end; at += t_.query_block) {
        add_tile(task, at, first_position + at - key + 1, keys, packed_keys, packed_values);
      }
    }
    finish(task);
  }

  // The tile's first query is number `at` of the task, and sees `visible` of the block's keys.
  void add_tile(const Task& task, Index at, Index visible, Index block_keys,
                const PackedRight& packed_keys, const PackedRight& packed_values) const {
    const Index rows = std::min(t_.query_block, task.queries - at);
    const Index keys = std::min(block_keys, visible + rows - 1);
    auto* left = left_.row<Word>(task.worker);
    const Tile scores{scores_.row<float>(task.worker), t_.score_stride, rows, keys};
    const Tile sums{sums_.row<float>(task.worker) + at * t_.sum_stride, t_.sum_stride, rows,
                    t_.value_dim};
    const Operand probabilities = t_.probability_tile(scores.row(t_.query_block));
    const Operand queries = AttentionTiles::head_of(
        attention_.queries, task.document_start + task.first_query + at, task.head);

    t_.kernel.multiply(t_.kernel.pack_left(queries, rows, t_.head_dim, left), packed_keys,
                       t_.kernel.words(t_.head_dim), scores, false);
    for (Index i = 0; i < rows; ++i) {
      float& largest = largest_.row<float>(task.worker)[at + i];
      float& total = totals_.row<float>(task.worker)[at + i];
      const Index padded = t_.mask(scores.row(i), visible + i, keys);
      const float here = t_.scale * t_.simd.maximum(scores.row(i), padded);
      if (here > largest) {
        if (total > 0) {
          const float shrink = std::exp(largest - here);
          t_.simd.scale(sums.row(i), shrink, sums.row(i), t_.value_dim, false);
          total *= shrink;
        }
        largest = here;
      }
      total +=
          t_.simd.exponentiate(scores.row(i), t_.scale, largest, probabilities.line(i), padded);
    }
    t_.kernel.multiply(t_.tile_as_left(probabilities, rows, keys, left), packed_values,
                       t_.kernel.words(keys), sums, true);
  }

  void finish(const Task& task) const {
    const Index first = task.document_start + task.first_query;
    const Operand out = AttentionTiles::head_of(attention_.out, first, task.head);
    for (Index i = 0; i < task.queries; ++i) {
      const float total = totals_.row<float>(task.worker)[i];
      t_.simd.scale(sums_.row<float>(task.worker) + i * t_.sum_stride, 1 / total, out.line(i),
                    t_.value_dim, false);
      attention_.log_sum_exp.row<float>(task.head)[first + i] =
          largest_.row<float>(task.worker)[i] + std::log(total);
    }
  }

  const Attention& attention_;
  const AttentionTiles t_;
  Tensor keys_, values_, left_, scores_, sums_, largest_, totals_;
};

}  // namespace

void attention_forward(Context& context, const Attention& attention) {
  const Arena::Scope scope(context.workspace());
  ForwardPass(context, attention).run(context);
}

}  // namespace turnout
