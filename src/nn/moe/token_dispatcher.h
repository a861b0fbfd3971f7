#pragma once

#include <algorithm>

#include "comm/exchange.h"
#include "ops/experts.h"
#include "parallel/box.h"
#include "schedule/layout.h"

namespace turnout {

/// What one layer's exchange brings one rank.
struct TokenLoad {
  Index sent = 0;  // Copies of its own tokens, the one that it keeps included.
  Index tokens = 0, routes = 0;
};

/// The ranks that share each layer's experts, and so each other's tokens.
struct ExpertGroup {
  std::vector<Index> ranks{};
  Index position = 0;  // This rank's.
  Dispatcher dispatcher = Dispatcher::all_to_all;
  std::vector<TokenLoad> assumed_loads{};  // By layer, for a dry run, which has no counts.
};

/// A layer's experts, in equal runs over the group.
struct ExpertSplit {
  Index layer, experts, per_rank;

  Index holders() const { return ceil_div(experts, per_rank); }
  Index experts_at(Index position) const { return tile_of(experts, per_rank, position).count; }
  /// The most ranks that one token is sent to.
  Index most_destinations(Dispatcher dispatcher, Index top_k) const {
    return dispatcher == Dispatcher::all_gather ? holders() : std::min(holders(), top_k);
  }
};

/// The journeys of one micro-batch's tokens in one layer. It only describes messages: the caller
/// starts them, and waits before it reads what they bring.
///
/// A token goes to a rank once, with all its routes. That rank weighs and sums what its own experts
/// give, so each way is the other's backward pass.
class TokenDispatcher {
 public:
  /// Decides where the tokens go, and adds the messages that tell each rank how many.
  TokenDispatcher(Context& context, Arena& saved, Arena& pinned, const ExpertGroup& group,
                  const ExpertSplit& split, const Tensor& chosen, Exchange& outgoing);

  // The rest need those counts to have arrived.

  TokenLoad load() const;
  /// If every rank of the group calls this, no token travels.
  void cancel(Context& context);

  /// Sends each row of [tokens, columns] where its token goes. Returns [load().tokens, columns],
  /// in `kept`.
  Tensor send_out(Context& context, Arena& scratch, Arena& kept, const Tensor& rows,
                  Exchange& outgoing) const;
  /// Masks, in routes that have arrived, those to other ranks' experts.
  void keep_own(Context& context, const Tensor& chosen) const;

  /// The way back for [load().tokens, columns]. The result is for `add_up`.
  Tensor send_back(Arena& scratch, const Tensor& rows, Exchange& outgoing) const;
  /// Sums each token's returned rows, in the order of the ranks.
  void add_up(Context& context, const Tensor& returned, const Tensor& out, Write write) const;

 private:
  bool sends_to_all() const { return group_->dispatcher == Dispatcher::all_gather; }
  void cut_by_rank(const Tensor& rows, const Tensor& counts, std::vector<Message>& messages) const;

  const ExpertGroup* group_;
  ExpertSplit split_;
  RoutePlan plan_;             // With ranks in place of experts.
  Tensor sending_, arriving_;  // i64 [ranks, 2] on the host: tokens and routes.
  bool is_dry_run_;
};

}  // namespace turnout
