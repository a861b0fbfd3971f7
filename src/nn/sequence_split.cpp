#include "nn/sequence_split.h"

#include <algorithm>

#include "comm/device_link.h"

namespace turnout {

Range even_part(Index size, Index parts, Index index) {
  const Index each = size / parts, longer = size % parts;
  return {index * each + std::min(index, longer), index < longer ? each + 1 : each};
}

void SequenceSplit::run(Context& context, Exchange exchange) const {
  const Arena::Scope scope(context.workspace());
  Index staged = 0;
  for (const auto* messages : {&exchange.sends, &exchange.receives}) {
    for (const auto& [peer, data] : *messages) {
      if (peer != rank_at(position_) && !data.is_contiguous())
        staged += staging_bytes(data.bytes());
    }
  }
  if (staged > 0 && context.backend().has_peer_groups())
    exchange.staging = context.workspace().allocate("packed slices", DType::i64, {staged / 8});
  exchange.channel = Channel::context;
  if (!context.is_dry_run()) comm_->run(exchange);
}

void SequenceSplit::all_gather(Context& context, std::string name, const Tensor& own,
                               const Tensor& whole) const {
  Exchange exchange{std::move(name)};
  for (Index position = 0; position < ranks(); ++position) {
    const Range rows = slice_at(position);
    exchange.sends.push_back({rank_at(position), own});
    exchange.receives.push_back({rank_at(position), whole.slice(0, rows.first, rows.count)});
  }
  run(context, std::move(exchange));
}

}  // namespace turnout
