#pragma once

#include "data/token_batch.h"
#include "model/spec.h"
#include "nn/pass.h"

namespace turnout {

/// Lists of integers that go to the device together, in one transfer.
class IndexLists {
 public:
  /// `room` is the most entries that all the lists can have.
  IndexLists(Arena& arena, std::string_view name, Index room)
      : room_(arena.allocate(name, DType::i64, {room})) {}

  /// Returns where the list will be.
  Tensor add(const std::vector<Index>& values);
  void upload(Context& context);

 private:
  Tensor room_;
  std::vector<Index> packed_;
};

/// Puts a batch where kernels read it, in one transfer. It takes as much of the arena for any
/// documents and targets as for the most that its tokens can have.
MicroBatch upload_batch(Context& context, Arena& arena, const TokenBatch& batch,
                        const ModelSpec& spec);

}  // namespace turnout
