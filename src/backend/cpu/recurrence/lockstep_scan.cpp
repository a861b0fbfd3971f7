#include "backend/cpu/recurrence/lockstep_scan.h"

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "backend/cpu/recurrence/thread_team.h"
#include "ops/chunked_scan.h"

namespace turnout::cpu {
namespace {

using Steps = ChunkSteps<ThreadTeam>;
using Chunks = std::span<const ScanChunk>;

std::vector<ScanChunk> chunks_of(const Groups& documents) {
  std::vector<ScanChunk> chunks;
  for (Index document = 0; document < documents.count(); ++document) {
    const Index first = documents.first(document), end = documents.first(document + 1);
    for (Index token = first; token < end; token += kScanChunk)
      chunks.push_back({first, token, end});
  }
  return chunks;
}

ScanMatrix from_column(ScanMatrix matrix, Index column) {
  if (matrix.data != nullptr) matrix.data += column * (matrix.is_bf16 ? 2 : 4);
  return matrix;
}

// These two move the origin of all that has value columns.
ScanCall from_column(ScanCall call, Index column) {
  for (ScanHeads* heads : {&call.values, &call.out, &call.d_values})
    heads->first = from_column(heads->first, column);
  for (float** states :
       {&call.first_state, &call.last_state, &call.d_first_state, &call.d_last_state}) {
    if (*states != nullptr) *states += column;
  }
  return call;
}

ScanScratch from_column(ScanScratch m, Index column) {
  for (ScanMatrix* matrix :
       {&m.state, &m.d_state, &m.v, &m.ks, &m.e, &m.u, &m.out, &m.spare, &m.d_u, &m.d_r})
    *matrix = from_column(*matrix, column);
  return m;
}

class LockstepScan {
 public:
  LockstepScan(Context& context, const ScanCall& call)
      : context_(context),
        call_(call),
        window_(std::clamp<Index>(kTasksPerThread * context.threads() / call.heads, 1,
                                  ceil_div(call.tokens, kScanChunk))),
        slice_(slice_width(call, context.threads())),
        packed_(ThreadTeam::allocate_packed(context, call)),
        scratch_(allocate("scan", window_ * call.heads, ScanScratch(call, nullptr).floats)),
        carried_(allocate("scan.carried", call.heads, call.state_floats())),
        checkpoints_(allocate("scan.states", call.heads, call.checkpoint_floats())) {}

  void forward(Chunks chunks) const {
    for_each_window(chunks, [&](Chunks window) {
      for_each_chunk(window, [](const Steps& steps, int /*head*/) {
        steps.open();
        steps.score();
      });
      carry(window, [](const Slice& slice) { slice.steps.carry_with_output(); });
    });
  }

  void backward(Chunks chunks) const {
    std::vector<ScanChunk> followed(chunks.begin(), chunks.end());
    std::erase_if(followed, std::mem_fn(&ScanChunk::is_last));
    for_each_window(followed, [&](Chunks window) {
      for_each_chunk(window, [](const Steps& steps, int /*head*/) { steps.open(); });
      carry(window, [](const Slice& slice) { slice.steps.carry_to_checkpoint(slice.checkpoints); });
    });
    for_each_window(std::vector(chunks.rbegin(), chunks.rend()), [&](Chunks window) {
      for_each_chunk(window, [&](const Steps& steps, int head) {
        steps.open();
        steps.restore(checkpoints_.row<float>(head));
        steps.score();
      });
      carry(window, [](const Slice& slice) {
        slice.steps.differentiate_values();
        slice.steps.copy_state(slice.carried, slice.own_d_state);
        slice.steps.differentiate_state();
      });
      for_each_chunk(
          window, [](const Steps& steps, int /*head*/) { steps.differentiate_keys_and_gates(); });
    });
  }

 private:
  // More tasks would even out the threads' loads, but a window's scratch should stay in the caches.
  static constexpr Index kTasksPerThread = 3;
  // A narrower slice would spend more on reading the chunk's keys than on multiplying them.
  static constexpr Index kNarrowestSlice = 32;

  // Some value columns of one head of a chunk.
  struct Slice {
    Steps steps;         // Their state and its gradient are both `carried`.
    ScanMatrix carried;  // It is the head's, and passes from chunk to chunk.
    ScanMatrix own_d_state;
    float* checkpoints;
  };

  // A slice is whole vectors, so each column meets the instructions that it would with no slices.
  static Index slice_width(const ScanCall& call, Index threads) {
    const Index slices = std::max<Index>(threads / call.heads, 1);
    return std::max(round_up(ceil_div(call.value_dim, slices), kMostLanes), kNarrowestSlice);
  }

  Tensor allocate(std::string_view name, Index rows, Index floats) const {
    return context_.workspace().allocate(name, DType::f32, {rows, floats});
  }
  ThreadTeam team_of(int worker) const {
    return {simd_of(context_), call_, packed_.row<Word>(worker)};
  }
  ScanScratch scratch_of(Index chunk, int head) const {
    return {call_, scratch_.row<float>(chunk * call_.heads + head)};
  }

  void for_each_window(Chunks chunks, FunctionRef<void(Chunks)> body) const {
    for (Index first = 0; first < std::ssize(chunks); first += window_)
      body(chunks.subspan(first, std::min(window_, std::ssize(chunks) - first)));
  }

  void for_each_chunk(Chunks window, FunctionRef<void(const Steps&, int head)> body) const {
    parallel_for(context_, std::ssize(window) * call_.heads, [&](Index task, int worker) {
      const Index chunk = task / call_.heads;
      const auto head = static_cast<int>(task % call_.heads);
      body({team_of(worker), call_, scratch_of(chunk, head), head, window[chunk], call_.value_dim},
           head);
    });
  }

  void carry(Chunks window, FunctionRef<void(const Slice&)> body) const {
    parallel_for(
        context_, ceil_div(call_.value_dim, slice_) * call_.heads, [&](Index task, int worker) {
          const auto head = static_cast<int>(task % call_.heads);
          const Index column = task / call_.heads * slice_;
          const auto columns = static_cast<int>(std::min(slice_, call_.value_dim - column));
          const ThreadTeam team = team_of(worker);
          const ScanCall call = from_column(call_, column);
          const ScanMatrix carried =
              ScanMatrix::of(carried_.row<float>(head) + column, ScanCall::padded(call.value_dim));
          float* checkpoints = call.is_backward ? checkpoints_.row<float>(head) + column : nullptr;
          for (Index chunk = 0; chunk < std::ssize(window); ++chunk) {
            ScanScratch matrices = from_column(scratch_of(chunk, head), column);
            const ScanMatrix own_d_state = matrices.d_state;
            matrices.state = matrices.d_state = carried;
            body({{team, call, matrices, head, window[chunk], columns},
                  carried,
                  own_d_state,
                  checkpoints});
          }
        });
  }

  Context& context_;
  const ScanCall& call_;
  const Arena::Scope scope_{context_.workspace()};
  Index window_, slice_;  // In chunks, and in value columns.
  Tensor packed_, scratch_, carried_, checkpoints_;
};

}  // namespace

void scan_in_lockstep(Context& context, const ScanCall& call, const Groups& documents) {
  const LockstepScan scan(context, call);
  if (context.is_dry_run()) return;
  call.is_backward ? scan.backward(chunks_of(documents)) : scan.forward(chunks_of(documents));
}

}  // namespace turnout::cpu
