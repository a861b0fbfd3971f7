#include "generate/batcher.h"

#include <algorithm>
#include <cmath>

#include "core/interruption.h"
#include "core/progress.h"

namespace turnout {

Batcher::Batcher(Engine& engine, const SamplingConfig& sampling, std::string name)
    : engine_(engine),
      sampling_(sampling),
      name_(std::move(name)),
      schedule_(engine.schedule(Purpose::generate, 1)),
      slots_(engine.options().cache_slots) {}

void Batcher::start(Slot& slot, const Request& request, bool continues) {
  const bool keeps =
      continues && slot.read < std::ssize(request.prompt) &&
      std::equal(slot.tokens.begin(), slot.tokens.begin() + slot.read, request.prompt.begin());
  const Index kept = keeps ? slot.read : 0;
  slot = {&request, request.prompt, kept, kept};
}

// Prompts go first, so that their sequences join the others.
TokenBatch Batcher::next_batch() {
  const Index chunk = engine_.options().prefill_chunk;
  const bool packs = engine_.context().backend().memory().traits.device == Device::cpu;
  TokenBatch batch;
  batch.is_decoding = std::ranges::all_of(
      slots_, [](const Slot& slot) { return slot.request == nullptr || slot.is_decoding; });
  for (Index number = 0; number < std::ssize(slots_); ++number) {
    Slot& slot = slots_[number];
    if (slot.request == nullptr || slot.is_decoding != batch.is_decoding) continue;
    const Index count = std::min(std::ssize(slot.tokens) - slot.read, chunk);
    const bool has_room = packs ? std::ssize(batch.tokens) + count <= chunk : batch.tokens.empty();
    if (!batch.is_decoding && !has_room) continue;
    batch.add_document(std::span(slot.tokens).subspan(slot.read, count), kNoTarget, slot.cached);
    batch.cache_slots.push_back(number);
    slot.read += count;
    slot.cached += count;
  }
  return batch;
}

Index Batcher::draw(const Slot& slot, const float* logits) const {
  const std::span choices(logits, slot.request->choices);
  if (!std::ranges::all_of(choices, [](float logit) { return std::isfinite(logit); }))
    throw std::runtime_error(name_ + ": its logits are not finite");
  const Index made = std::ssize(slot.tokens) - std::ssize(slot.request->prompt);
  return sample(choices, slot.tokens, sampling_, slot.request->random.uniform(made));
}

NewToken Batcher::append(Slot& slot, Index token, Index request) const {
  slot.tokens.push_back(token);
  const bool is_end = std::ranges::count(slot.request->ends, token) > 0;
  const bool is_last =
      is_end || std::ssize(slot.tokens) - std::ssize(slot.request->prompt) == slot.request->limit;
  const Index positions = engine_.options().positions;
  slot.is_decoding = !slot.request->slides || slot.cached < positions;
  if (!slot.is_decoding) {
    slot.cached = 0;
    slot.read = std::ssize(slot.tokens) - ceil_div(positions, 2);
  }
  if (is_last) slot.request = nullptr;
  return {request, token, is_end, is_last};
}

// In tokens, as if every reply ran to its limit.
Index Batcher::work_of(const Request& request, Mode mode) {
  return std::ssize(request.prompt) + (mode == Mode::batch ? request.limit : 0);
}

Index Batcher::work_in_slots(Mode mode) const {
  Index left = 0;
  for (const Slot& slot : slots_)
    left += slot.request != nullptr ? work_of(*slot.request, mode) - slot.read : 0;
  return left;
}

void Batcher::run(std::span<const Request> requests, FunctionRef<void(const NewToken&)> on_token,
                  Mode mode) {
  const Index count = std::ssize(slots_);
  Index work = 0;
  for (const Request& request : requests) work += work_of(request, mode);
  Index unstarted = work;
  std::optional<ProgressBar> bar(std::in_place, "generating tokens", work);
  for (std::span waiting = requests;;) {
    check_interruption();
    // A pass over prompts reads all the weights, so it waits for several slots to be free.
    const Index free = std::ranges::count(slots_, nullptr, &Slot::request);
    if (free == count && waiting.empty()) return;
    for (Slot& slot : slots_) {
      if (slot.request != nullptr || waiting.empty() || free < ceil_div(count, 4)) continue;
      start(slot, waiting.front(), mode == Mode::continued_stream);
      unstarted -= work_of(waiting.front(), mode);
      waiting = waiting.subspan(1);
    }

    const TokenBatch batch = next_batch();
    std::vector<NewToken> made;
    const auto take = [&](const Tensor& logits) {
      for (Index row = 0; row < logits.size(0); ++row) {
        Slot& slot = slots_[batch.cache_slots[row]];
        if (slot.read < std::ssize(slot.tokens)) continue;
        made.push_back(
            append(slot, draw(slot, logits.row<float>(row)), slot.request - requests.data()));
      }
    };
    engine_.execute(schedule_, {&batch, 1}, Purpose::generate, {}, [&](const PassOutputs& outputs) {
      engine_.readback().fetch(outputs.last_logits, take);
    });
    engine_.readback().finish();
    if (mode != Mode::batch && !made.empty()) bar.reset();
    if (bar) bar->set(work - unstarted - work_in_slots(mode), work);
    for (const NewToken& token : made) on_token(token);
  }
}

}  // namespace turnout
