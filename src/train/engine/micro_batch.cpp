#include "train/engine/micro_batch.h"

namespace turnout {

MicroBatch upload_batch(Context& context, Arena& arena, const TokenBatch& batch) {
  const Index tokens = std::ssize(batch.tokens);
  // Five lists for the model, of which the offsets may have one more, and four for each depth.
  const Tensor room =
      arena.allocate("micro-batch", DType::i64, {(5 + 4 * std::ssize(batch.ahead)) * tokens + 1});
  std::vector<Index> packed;
  const auto add = [&](const std::vector<Index>& values) {
    packed.insert(packed.end(), values.begin(), values.end());
    return room.slice(0, std::ssize(packed) - std::ssize(values), std::ssize(values));
  };
  const auto add_targets = [&](const std::vector<Index>& ids) {
    std::vector<Index> scored;
    for (Index token = 0; token < tokens; ++token) {
      if (ids[token] != kNoTarget) scored.push_back(token);
    }
    return Targets{add(ids), add(scored)};
  };
  MicroBatch uploaded{add(batch.tokens),
                      add_targets(batch.targets),
                      add(batch.positions),
                      {add(batch.document_offsets), batch.longest_document}};
  for (const TokenBatch::Shifted& shifted : batch.ahead) {
    uploaded.ahead.push_back(
        {add(shifted.tokens), add_targets(shifted.targets), add(shifted.mask)});
  }
  if (!context.is_dry_run()) {
    const Index count = std::ssize(packed);
    context.backend().upload({packed.data(), DType::i64, {count}}, room.slice(0, 0, count));
  }
  return uploaded;
}

}  // namespace turnout
