#pragma once

#include <algorithm>

#include "comm/exchange.h"
#include "nn/expert_group.h"
#include "ops/experts.h"
#include "parallel/box.h"

namespace turnout {

/// A layer's experts, in equal runs over the group.
struct ExpertSplit {
  Index layer, experts, per_rank;
  Index copies = 0;  // The copies of others' experts that each rank with experts has room for.

  /// Routes are sent by place: position · places_per_rank() + an index among that rank's experts,
  /// after which come its copies. With no room for copies, an expert's place is its own number.
  Index places_per_rank() const { return per_rank + copies; }
  Index expert_ranks() const { return ceil_div(experts, per_rank); }
  Index experts_at(Index position) const { return tile_of(experts, per_rank, position).count; }
  /// The most ranks that one token is sent to.
  Index most_destinations(Dispatcher dispatcher, Index top_k) const {
    return dispatcher == Dispatcher::all_gather ? expert_ranks() : std::min(expert_ranks(), top_k);
  }
};

/// The all-to-all (or all-gather) of one micro-batch's tokens in one layer. It only describes
/// messages: the executor starts them, and waits before the action that reads what they bring.
///
/// A token goes to a rank once, with all its routes. That rank weights and sums its own experts'
/// outputs, so dispatch and combine are each other's backward pass.
class TokenDispatcher {
 public:
  /// Decides where the tokens go, and adds the messages that tell each rank how many.
  TokenDispatcher(Context& context, Arena& saved, Arena& pinned, const ExpertGroup& group,
                  const ExpertSplit& split, const Tensor& places, Exchange& outgoing);

  Index own_experts() const { return split_.experts_at(group_->position); }

  // The functions below need those counts to have arrived.

  TokenLoad load() const;
  /// If every rank of the group calls this, no token is sent.
  void cancel(Context& context);

  /// Sends each row of [tokens, columns] where its token goes. Returns [load().tokens, columns],
  /// in `kept`.
  Tensor send_to_experts(Context& context, Arena& scratch, Arena& kept, const Tensor& rows,
                         Exchange& outgoing) const;
  /// Turns places that have arrived into this rank's indices, and masks those of other ranks.
  void mask_remote_routes(Context& context, const Tensor& places) const;

  /// The way back for [load().tokens, columns]. The result is for `unpermute`.
  Tensor send_back(Arena& scratch, const Tensor& rows, Exchange& outgoing) const;
  /// Sums each token's returned rows, in the order of the ranks.
  void unpermute(Context& context, const Tensor& returned, const Tensor& out, Write write) const;

 private:
  bool sends_to_all() const { return group_->dispatcher == Dispatcher::all_gather; }
  void cut_by_rank(const Tensor& rows, const Tensor& counts, std::vector<Message>& messages) const;

  const ExpertGroup* group_;
  ExpertSplit split_;
  RoutePlan plan_;             // A permutation by destination rank, in place of one by expert.
  Tensor sending_, arriving_;  // i64 [ranks, 2] on the host: tokens and routes.
  bool is_dry_run_;
};

}  // namespace turnout
