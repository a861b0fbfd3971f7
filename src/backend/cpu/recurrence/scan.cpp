// The chunked scan on the CPU. A thread takes one head through one document, with all its matrices
// in its own cache. If that would leave many threads idle, they share the work as lockstep_scan.h
// describes. Both ways give the same bits, so the choice may follow the thread count.

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <vector>

#include "backend/cpu/groups.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/recurrence/lockstep_scan.h"
#include "backend/cpu/recurrence/thread_team.h"
#include "ops/chunked_scan.h"

namespace turnout::cpu {
namespace {

std::vector<Index> longest_first(const Groups& documents) {
  std::vector<Index> order(documents.count());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](Index at) { return documents.rows(at); });
  return order;
}

// In lockstep a chunk's matrices leave the cache between steps, which then take nearly half as long
// again. So it pays only if the busiest thread would otherwise have 1.5 times an even share.
bool leaves_threads_idle(const Groups& documents, std::span<const Index> order, Index heads,
                         Index threads) {
  std::priority_queue loads(std::greater<Index>{}, std::vector<Index>(threads));
  Index busiest = 0;
  for (Index task = 0; task < std::ssize(order) * heads; ++task) {
    const Index load = loads.top() + documents.rows(order[task / heads]);
    loads.pop();
    loads.push(load);
    busiest = std::max(busiest, load);
  }
  return busiest > kScanChunk && 2 * busiest * threads >= 3 * documents.end() * heads;
}

void scan_heads_apart(Context& context, const ScanCall& call, const Groups& documents,
                      std::span<const Index> order) {
  const Arena::Scope scope(context.workspace());
  const Tensor scratch = worker_scratch(context, "scan", ScanScratch(call, nullptr).floats);
  const Tensor packed = ThreadTeam::allocate_packed(context, call);
  // There is a set of checkpoints for each head or for each worker, whichever are fewer.
  const int sets = std::min(call.heads, context.threads());
  const Tensor checkpoints =
      context.workspace().allocate("scan.states", DType::f32, {sets, call.checkpoint_floats()});
  parallel_for(context, documents.count() * call.heads, [&](Index task, int worker) {
    const ThreadTeam team(simd_of(context), call, packed.row<Word>(worker));
    const ScanScratch matrices(call, scratch.row<float>(worker));
    const auto head = static_cast<int>(task % call.heads);
    const ChunkedScan scan(team, call, matrices, head);
    const Index document = order[task / call.heads];
    const Index first = documents.first(document), end = documents.first(document + 1);
    if (!call.is_backward) return scan.forward(first, end);
    scan.backward(first, end, checkpoints.row<float>(sets == call.heads ? head : worker));
  });
}

}  // namespace

void scan_documents(Context& context, const ScanCall& call, const Tensor& offsets) {
  const Groups documents(context, offsets, call.tokens);
  const bool may_share = call.tokens > kScanChunk && call.heads < 2 * context.threads();
  if (context.is_dry_run()) {  // It cannot read the documents, so it takes room for either way.
    if (may_share) scan_in_lockstep(context, call, documents);
    return scan_heads_apart(context, call, documents, {});
  }
  require(documents.end() == call.tokens, "documents cover {} of {} tokens", documents.end(),
          call.tokens);
  const std::vector<Index> order = longest_first(documents);
  if (may_share && leaves_threads_idle(documents, order, call.heads, context.threads()))
    return scan_in_lockstep(context, call, documents);
  scan_heads_apart(context, call, documents, order);
}

}  // namespace turnout::cpu
