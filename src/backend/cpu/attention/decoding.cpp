#include "backend/cpu/attention/decoding.h"

#include <cmath>

#include "backend/cpu/attention/tiles.h"
#include "backend/cpu/parallel.h"

namespace turnout::cpu {
namespace {

class OneToken {
 public:
  OneToken(Context& context, const Attention& attention)
      : attention_(attention),
        t_(context, attention),
        group_(t_.heads / t_.kv_heads),
        keys_(std::min(t_.window, t_.cached + 1)),
        blocks_(ceil_div(keys_, kKeys)),
        splits_(std::min(blocks_, kMostSplits)),
        stride_(round_up(t_.value_dim, kMostLanes) + kMostLanes),
        scores_(worker_scratch(context, "scores", group_ * kKeys)),
        partials_(context.workspace().allocate("partial softmaxes", DType::f32,
                                               {splits_, t_.heads, stride_})) {}

  void run(const Context& context) const {
    if (context.is_dry_run()) return;
    parallel_for(context, splits_ * t_.kv_heads, [&](Index task, int worker) {
      attend(task / t_.kv_heads, task % t_.kv_heads, scores_.row<float>(worker));
    });
    for (Index head = 0; head < t_.heads; ++head) merge(head);
  }

 private:
  static constexpr Index kKeys = 256, kMostSplits = 16;

  // One head's online softmax over one split: Σ exp(score - largest) · value, and that sum without
  // the values.
  struct Partial {
    float* sums;
    float &largest, &total;
  };

  Partial partial(Index split, Index head) const {
    float* row = partials_.row<float>(split) + head * stride_;
    return {row, row[stride_ - 2], row[stride_ - 1]};
  }

  void raise(const Partial& partial, float largest) const {
    if (!(largest > partial.largest)) return;
    const float factor = std::exp(partial.largest - largest);
    t_.simd.scale(partial.sums, factor, partial.sums, t_.value_dim, false);
    partial.total *= factor;
    partial.largest = largest;
  }

  void attend(Index split, Index kv_head, float* scores) const {
    const Index head = kv_head * group_, end = t_.cached + 1;
    const Operand queries{AttentionTiles::head_of(attention_.queries, 0, head).start,
                          attention_.queries.stride(1)};
    const Tile sums{partial(split, head).sums, stride_, group_, t_.value_dim};
    clear(sums.data, group_ * stride_);
    for (Index i = 0; i < group_; ++i) partial(split, head + i).largest = -1e30F;
    for (Index block = blocks_ * split / splits_; block < blocks_ * (split + 1) / splits_;
         ++block) {
      const Index key = end - keys_ + block * kKeys;
      const Tile tile{scores, kKeys, group_, std::min(kKeys, end - key)};
      t_.simd.multiply_lines(queries, AttentionTiles::head_of(attention_.keys, key, kv_head),
                             t_.head_dim, tile, false);
      for (Index i = 0; i < group_; ++i) {
        const Partial own = partial(split, head + i);
        raise(own, t_.scale * t_.simd.maximum(tile.row(i), tile.columns));
        own.total +=
            t_.simd.exponentiate(tile.row(i), t_.scale, own.largest, tile.row(i), tile.columns);
      }
      t_.simd.mix_lines(tile, AttentionTiles::head_of(attention_.values, key, kv_head), sums);
    }
  }

  void merge(Index head) const {
    const Partial all = partial(0, head);
    for (Index split = 1; split < splits_; ++split) {
      const Partial next = partial(split, head);
      raise(all, next.largest);
      const float factor = std::exp(next.largest - all.largest);
      t_.simd.scale(next.sums, factor, all.sums, t_.value_dim, true);
      all.total += factor * next.total;
    }
    t_.simd.scale(all.sums, 1 / all.total, AttentionTiles::head_of(attention_.out, 0, head).start,
                  t_.value_dim, false);
    *attention_.log_sum_exp.row<float>(head) = all.largest + std::log(all.total);
  }

  const Attention& attention_;
  const AttentionTiles t_;
  const Index group_, keys_, blocks_, splits_, stride_;
  const Tensor scores_, partials_;
};

}  // namespace

void attend_one_token(Context& context, const Attention& attention) {
  OneToken(context, attention).run(context);
}

}  // namespace turnout::cpu
