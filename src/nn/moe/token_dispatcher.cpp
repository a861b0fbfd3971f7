#include "nn/moe/token_dispatcher.h"

#include <algorithm>

#include "ops/elementwise.h"
#include "ops/permute.h"

namespace turnout {

TokenDispatcher::TokenDispatcher(Context& context, Arena& saved, Arena& pinned,
                                 const ExpertGroup& group, const ExpertSplit& split,
                                 const Tensor& places, Exchange& outgoing)
    : group_(&group), split_(split), is_dry_run_(context.is_dry_run()) {
  const Index ranks = std::ssize(group.ranks);
  const Index most = split.most_destinations(group.dispatcher, places.size(1));
  plan_ = RoutePlan::allocate(saved, places.size(0), most, ranks);
  const Tensor counts = saved.allocate("dispatch.counts", DType::i64, {2, ranks, 2});
  const Tensor on_host = pinned.allocate("dispatch.counts", DType::i64, counts.shape());
  sending_ = on_host[0];
  arriving_ = on_host[1];
  const Arena::Scope scope(context.workspace());
  const Tensor destinations =
      context.workspace().allocate("dispatch.destinations", DType::i64, {places.size(0), most});
  find_destinations(context, places, split.places_per_rank(), sends_to_all(), destinations,
                    counts[0]);
  plan_routes(context, destinations, plan_);
  if (is_dry_run_) return;
  outgoing.readback = {counts, on_host};
  for (Index i = 0; i < ranks; ++i) {
    outgoing.sends.push_back({group.ranks[i], counts[0][i]});
    outgoing.receives.push_back({group.ranks[i], counts[1][i]});
  }
}

TokenLoad TokenDispatcher::load() const {
  if (is_dry_run_) return group_->assumed_loads.at(split_.layer);
  TokenLoad load;
  for (Index i = 0; i < sending_.size(0); ++i) {
    load.sent += sending_.row<Index>(i)[0];
    load.tokens += arriving_.row<Index>(i)[0];
    load.routes += arriving_.row<Index>(i)[1];
  }
  return load;
}

void TokenDispatcher::cancel(Context& context) {
  for (const Tensor& counts : {sending_, arriving_}) {
    std::fill_n(counts.data<Index>(), counts.elements(), 0);
  }
  fill(context, plan_.route_row, -1);
}

void TokenDispatcher::cut_by_rank(const Tensor& rows, const Tensor& counts,
                                  std::vector<Message>& messages) const {
  for (Index i = 0, first = 0; i < counts.size(0) && !is_dry_run_; ++i) {
    const Index tokens = counts.row<Index>(i)[0];
    messages.push_back({group_->ranks[i], rows.slice(0, first, tokens)});
    first += tokens;
  }
}

Tensor TokenDispatcher::send_to_experts(Context& context, Arena& scratch, Arena& kept,
                                        const Tensor& rows, Exchange& outgoing) const {
  const TokenLoad counted = load();
  const Tensor arrived =
      kept.allocate("dispatch.arrived", rows.dtype(), {counted.tokens, rows.size(1)});
  cut_by_rank(arrived, arriving_, outgoing.receives);
  if (sends_to_all()) {
    for (Index i = 0; i < sending_.size(0) && !is_dry_run_; ++i) {
      outgoing.sends.push_back({group_->ranks[i], rows.slice(0, 0, sending_.row<Index>(i)[0])});
    }
    return arrived;
  }
  const Tensor packed =
      scratch.allocate("dispatch.packed", rows.dtype(), {counted.sent, rows.size(1)});
  gather_rows(context, rows, plan_.row_token.slice(0, 0, counted.sent), packed);
  cut_by_rank(packed, sending_, outgoing.sends);
  return arrived;
}

void TokenDispatcher::mask_remote_routes(Context& context, const Tensor& places) const {
  const Index each = split_.places_per_rank();
  keep_own_routes(context, places, group_->position * each, each);
}

Tensor TokenDispatcher::send_back(Arena& scratch, const Tensor& rows, Exchange& outgoing) const {
  const Tensor returned =
      scratch.allocate("combine.returned", rows.dtype(), {load().sent, rows.size(1)});
  cut_by_rank(rows, arriving_, outgoing.sends);
  cut_by_rank(returned, sending_, outgoing.receives);
  return returned;
}

void TokenDispatcher::unpermute(Context& context, const Tensor& returned, const Tensor& out,
                                Write write) const {
  sum_rows(context, returned, plan_.route_row, out, write);
}

}  // namespace turnout
