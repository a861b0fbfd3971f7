#include "moe/token_exchange.h"

#include <algorithm>

#include "ops/permute.h"

namespace turnout {

TokenExchange::TokenExchange(Context& context, Arena& saved, const ExpertGroup& group,
                             const ExpertSplit& split, const Tensor& chosen, Exchange& outgoing)
    : group_(&group), split_(split) {
  const Index ranks = std::ssize(group.ranks);
  const Index most = split.most_destinations(group.dispatcher, chosen.size(1));
  plan_ = RoutePlan::allocate(saved, chosen.size(0), most, ranks);
  sending_ = saved.allocate("dispatch.sending", DType::i64, {ranks, 2});
  arriving_ = saved.allocate("dispatch.arriving", DType::i64, {ranks, 2});
  const Arena::Scope scope(context.workspace());
  const Tensor destinations =
      context.workspace().allocate("dispatch.destinations", DType::i64, {chosen.size(0), most});
  find_destinations(context, chosen, split.per_rank, sends_to_all(), destinations, sending_);
  plan_routes(context, destinations, plan_);
  for (Index i = 0; i < ranks && !context.is_dry_run(); ++i) {
    outgoing.sends.push_back({group.ranks[i], sending_[i]});
    outgoing.receives.push_back({group.ranks[i], arriving_[i]});
  }
}

TokenLoad TokenExchange::load() const {
  if (sending_.data() == nullptr) return group_->assumed_loads.at(split_.layer);
  TokenLoad load;
  for (Index i = 0; i < sending_.size(0); ++i) {
    load.sent += sending_.row<Index>(i)[0];
    load.tokens += arriving_.row<Index>(i)[0];
    load.routes += arriving_.row<Index>(i)[1];
  }
  return load;
}

void TokenExchange::cancel() {
  for (const Tensor& counts : {sending_, arriving_}) {
    std::fill_n(counts.data<Index>(), counts.elements(), 0);
  }
  std::fill_n(plan_.route_row.data<Index>(), plan_.route_row.elements(), -1);
}

void TokenExchange::cut_by_rank(const Tensor& rows, const Tensor& counts,
                                std::vector<Message>& messages) const {
  for (Index i = 0, first = 0; i < counts.size(0) && sending_.data() != nullptr; ++i) {
    const Index tokens = counts.row<Index>(i)[0];
    messages.push_back({group_->ranks[i], rows.slice(0, first, tokens)});
    first += tokens;
  }
}

Tensor TokenExchange::send_out(Context& context, Arena& scratch, Arena& kept, const Tensor& rows,
                               Exchange& outgoing) const {
  const TokenLoad counted = load();
  const Tensor arrived =
      kept.allocate("dispatch.arrived", rows.dtype(), {counted.tokens, rows.size(1)});
  cut_by_rank(arrived, arriving_, outgoing.receives);
  if (sends_to_all()) {
    for (Index i = 0; i < sending_.size(0) && sending_.data() != nullptr; ++i) {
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

void TokenExchange::keep_own(Context& context, const Tensor& chosen) const {
  keep_own_routes(context, chosen, group_->position * split_.per_rank, split_.per_rank);
}

Tensor TokenExchange::send_back(Arena& scratch, const Tensor& rows, Exchange& outgoing) const {
  const Tensor returned =
      scratch.allocate("combine.returned", rows.dtype(), {load().sent, rows.size(1)});
  cut_by_rank(rows, arriving_, outgoing.sends);
  cut_by_rank(returned, sending_, outgoing.receives);
  return returned;
}

void TokenExchange::add_up(Context& context, const Tensor& returned, const Tensor& out,
                           Write write) const {
  sum_rows(context, returned, plan_.route_row, out, write);
}

}  // namespace turnout
