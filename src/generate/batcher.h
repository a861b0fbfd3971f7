#pragma once

#include <functional>

#include "core/random.h"
#include "generate/sampling.h"
#include "runtime/engine.h"

// Continuous batching: sequences decode together, and one that ends gives its cache slot to the
// next prompt.
//
// A reply does not depend on its batch, because all that decides a token's rounding follows from
// its own sequence. A pass either decodes or reads prompts, never both; a prompt is cut into chunks
// by its own length; and no row of either kind of GEMM depends on the other rows. A GPU's library
// GEMMs break that last rule, so there each prompt has its passes to itself.

namespace turnout {

struct Request {
  std::vector<Index> prompt;
  Index limit;    // The most new tokens, from 1.
  Index choices;  // They are drawn from so many of the vocabulary's first.
  std::vector<Index> ends;
  CounterRng random;
  /// When the cache is full, go on from the latest half of it.
  bool slides = false;
};

struct NewToken {
  Index request, id;
  bool is_end, is_last;  // A token is last if it is an end, or reaches the limit.
};

class Batcher {
 public:
  /// `name` is the model's, for errors.
  Batcher(Engine& engine, const SamplingConfig& sampling, std::string name);

  /// A stream is one request whose tokens are shown as they come, so only its prompt has a progress
  /// bar. A continued one takes up what the last call left in the cache, if it starts with that.
  enum class Mode : std::uint8_t { batch, stream, continued_stream };

  /// It can be interrupted.
  void run(std::span<const Request> requests, FunctionRef<void(const NewToken&)> on_token,
           Mode mode);

 private:
  struct Slot {
    const Request* request = nullptr;  // Null if the slot is free.
    std::vector<Index> tokens{};       // The prompt, and then the new ones.
    Index read = 0;                    // How many of them have been through the model.
    Index cached = 0;                  // How many of those the cache holds.
    bool is_decoding = false;
  };

  static void start(Slot& slot, const Request& request, bool continues);
  TokenBatch next_batch();
  Index draw(const Slot& slot, const float* logits) const;
  static Index work_of(const Request& request, Mode mode);
  Index work_in_slots(Mode mode) const;
  NewToken append(Slot& slot, Index token, Index request) const;

  Engine& engine_;
  SamplingConfig sampling_;
  std::string name_;
  Schedule schedule_;
  std::vector<Slot> slots_;
};

}  // namespace turnout
