#include "nn/mixers/split_attention.h"

#include <numeric>

#include "core/error.h"
#include "ops/elementwise.h"

namespace turnout {
namespace {

// Where a cut between ranks falls among query heads that share a KV head, that head is repeated.
// Returns how many query heads then share each repeat.
Index heads_per_repeat(Index heads, Index kv_heads, Index ranks) {
  Index sharing = heads / kv_heads;
  for (Index position = 1; position < ranks; ++position)
    sharing = std::gcd(sharing, even_part(heads, ranks, position).first);
  return sharing;
}

// One call's tensors as this rank's heads see them, which are all in the workspace.
class HeadSplit {
 public:
  HeadSplit(Context& context, const SequenceSplit& split, const Attention& attention)
      : context_(context),
        split_(split),
        scope_(context.workspace()),
        heads_(attention.queries.size(1)),
        sharing_(heads_per_repeat(heads_, attention.keys.size(1), split.ranks())),
        repeats_(heads_ / attention.keys.size(1) / sharing_) {
    expect(split.ranks() <= heads_);
  }

  // A tensor in both of its forms.
  struct Pair {
    Tensor by_token, by_head;
    int token_axis = 0;
    Index sharing = 1;  // The query heads for each of its own.
  };

  Pair queries(const Tensor& by_token) const { return pair_for(by_token, 1); }
  Pair log_sum_exp(const Tensor& by_token) const {
    return {by_token, allocate(DType::f32, {own_heads(1), split_.tokens()}), 1};
  }
  // Room for keys, values or their gradients, with the repeats.
  Pair room_for_keys(const Tensor& like) const {
    const Shape repeated = like.shape().with(1, heads_ / sharing_);
    return pair_for(repeats_ == 1 ? like : allocate(like.dtype(), repeated), sharing_);
  }
  Pair keys(const Tensor& by_token) const {
    const Pair pair = room_for_keys(by_token);
    for (Index head = 0; repeats_ > 1 && head < by_token.size(1); ++head)
      copy_part(context_, by_token.slice(1, head, 1), repeats_of(pair, head));
    return pair;
  }
  void sum_repeats(const Pair& pair, const Tensor& out) const {
    for (Index head = 0; repeats_ > 1 && head < out.size(1); ++head)
      copy_part(context_, repeats_of(pair, head), out.slice(1, head, 1));
  }

  void to_heads(std::initializer_list<Pair> pairs) const {
    split_.run(context_, from_tokens("all-to-all of tokens for heads", pairs));
  }
  void to_tokens(std::initializer_list<Pair> pairs) const {
    Exchange exchange = from_tokens("all-to-all of heads for tokens", pairs);
    std::swap(exchange.sends, exchange.receives);
    split_.run(context_, std::move(exchange));
  }

 private:
  Tensor allocate(DType dtype, const Shape& shape) const {
    return context_.workspace().allocate("attention.by_head", dtype, shape);
  }
  Index own_heads(Index sharing) const {
    return even_part(heads_, split_.ranks(), split_.position()).count / sharing;
  }
  Pair pair_for(const Tensor& by_token, Index sharing) const {
    return {by_token,
            allocate(by_token.dtype(), {split_.tokens(), own_heads(sharing), by_token.size(2)}), 0,
            sharing};
  }
  Tensor repeats_of(const Pair& pair, Index kv_head) const {
    return pair.by_token.slice(1, kv_head * repeats_, repeats_);
  }

  Exchange from_tokens(std::string name, std::initializer_list<Pair> pairs) const {
    Exchange exchange{std::move(name)};
    for (const auto& [by_token, by_head, token_axis, sharing] : pairs) {
      for (Index position = 0; position < split_.ranks(); ++position) {
        const Range heads = even_part(heads_, split_.ranks(), position);
        const Range rows = split_.slice_at(position);
        const Index peer = split_.rank_at(position);
        exchange.sends.push_back(
            {peer, by_token.slice(1 - token_axis, heads.first / sharing, heads.count / sharing)});
        exchange.receives.push_back({peer, by_head.slice(token_axis, rows.first, rows.count)});
      }
    }
    return exchange;
  }

  Context& context_;
  const SequenceSplit& split_;
  const Arena::Scope scope_;
  const Index heads_, sharing_, repeats_;
};

struct SplitCall {
  SplitCall(const HeadSplit& heads, const SequenceSplit& split, const Attention& attention)
      : queries(heads.queries(attention.queries)),
        keys(heads.keys(attention.keys)),
        values(heads.keys(attention.values)),
        out(heads.queries(attention.out)),
        log_sum_exp(heads.log_sum_exp(attention.log_sum_exp)),
        by_head{queries.by_head, keys.by_head,        values.by_head,  split.whole().documents,
                out.by_head,     log_sum_exp.by_head, attention.scale, attention.window} {}

  HeadSplit::Pair queries, keys, values, out, log_sum_exp;
  Attention by_head;
};

}  // namespace

void attention_forward(Context& context, const SequenceSplit& split, const Attention& attention) {
  const HeadSplit heads(context, split, attention);
  const SplitCall call(heads, split, attention);
  heads.to_heads({call.queries, call.keys, call.values});
  attention_forward(context, call.by_head);
  heads.to_tokens({call.out, call.log_sum_exp});
}

void attention_backward(Context& context, const SequenceSplit& split, const Attention& attention,
                        const Tensor& d_out, const AttentionHeads& gradients) {
  const HeadSplit heads(context, split, attention);
  const SplitCall call(heads, split, attention);
  const HeadSplit::Pair d_attended = heads.queries(d_out);
  heads.to_heads({call.queries, call.keys, call.values, call.out, call.log_sum_exp, d_attended});
  const HeadSplit::Pair d_queries = heads.queries(gradients.queries),
                        d_keys = heads.room_for_keys(gradients.keys),
                        d_values = heads.room_for_keys(gradients.values);
  attention_backward(context, call.by_head, d_attended.by_head,
                     {d_queries.by_head, d_keys.by_head, d_values.by_head});
  heads.to_tokens({d_queries, d_keys, d_values});
  heads.sum_repeats(d_keys, gradients.keys);
  heads.sum_repeats(d_values, gradients.values);
}

// The backward pass sends all that the forward pass did, and a gradient for each but log_sum_exp.
double split_attention_bytes(const AttentionShape& shape, Phase phase, Index ranks,
                             DType precision) {
  if (phase == Phase::backward_weights) return 0;
  const Index kv_heads = shape.heads / heads_per_repeat(shape.heads, shape.kv_heads, ranks);
  const Index heads = (shape.heads + kv_heads) * (shape.head_dim + shape.value_dim);
  const Index bytes = (phase == Phase::backward_input ? 2 : 1) * heads * size_of(precision) +
                      shape.heads * size_of(DType::f32);
  return static_cast<double>(bytes * (ranks - 1)) / static_cast<double>(ranks);
}

}  // namespace turnout
