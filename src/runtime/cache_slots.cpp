#include "runtime/cache_slots.h"

#include "core/error.h"

namespace turnout {

CacheSlots::CacheSlots(Arena& state, const std::vector<std::vector<CachedTensor>>& layers,
                       const CacheSize& size, Index slots, DType precision)
    : slots_(slots, CacheSlot(layers.size())), current_{size, slots, true, {}, {}} {
  for (Index slot = 0; slot < slots; ++slot) {
    for (std::size_t layer = 0; layer < layers.size(); ++layer) {
      std::vector<Tensor>& own = slots_[slot][layer];
      for (const auto& [shape, is_f32, is_shared] : layers[layer]) {
        own.push_back(is_shared && slot > 0
                          ? slots_[0][layer][own.size()]
                          : state.allocate("KV cache", is_f32 ? DType::f32 : precision, shape));
      }
    }
  }
}

const KvCache& CacheSlots::begin_pass(Context& context, Arena& arena, const TokenBatch& batch) {
  const Index count = std::ssize(batch.cache_slots);
  expect(count + 1 == std::ssize(batch.document_offsets) && count <= current_.slots);
  current_.is_new = current_.sequences.empty();
  current_.sequences.clear();
  // The last rows, and then the offsets {0, tokens} of each sequence.
  const Tensor room = arena.allocate("cached sequences", DType::i64, {3 * current_.slots});
  std::vector<Index> packed(3 * count);
  for (Index i = 0; i < count; ++i) {
    const Index first = batch.document_offsets[i], tokens = batch.document_offsets[i + 1] - first;
    const Index cached = batch.positions[first];
    expect(tokens <= current_.size.chunk && cached + tokens <= current_.size.positions);
    packed[i] = first + tokens - 1;
    packed[count + 2 * i + 1] = tokens;
    current_.sequences.push_back({&slots_.at(batch.cache_slots[i]), cached, first, tokens,
                                  Documents{room.slice(0, count + 2 * i, 2), tokens}});
  }
  current_.last_tokens = room.slice(0, 0, count);
  if (!context.is_dry_run())
    context.backend().upload({packed.data(), DType::i64, {3 * count}}, room.slice(0, 0, 3 * count));
  return current_;
}

}  // namespace turnout
