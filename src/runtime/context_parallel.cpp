#include "runtime/context_parallel.h"

#include <algorithm>

#include "ops/elementwise.h"
#include "runtime/micro_batch.h"

namespace turnout {
namespace {

// Each padding token is a document that predicts nothing, and that routers skip.
TokenBatch padded_to(TokenBatch batch, Index tokens) {
  const Index token = 0;
  while (std::ssize(batch.tokens) < tokens) batch.add_document({&token, 1}, kNoTarget);
  if (!batch.token_indices.empty()) batch.token_indices.resize(batch.tokens.size());
  for (TokenBatch::Shifted& shifted : batch.mtp) {
    shifted.tokens.resize(batch.tokens.size());
    shifted.targets.resize(batch.tokens.size(), kNoTarget);
    shifted.mask.resize(batch.tokens.size());
  }
  return batch;
}

// The documents' offsets within these rows, counted from the first of them.
std::vector<Index> offsets_within(const std::vector<Index>& offsets, Range rows) {
  std::vector<Index> within{0};
  for (const Index offset : offsets) {
    if (offset > rows.first && offset < rows.end()) within.push_back(offset - rows.first);
  }
  within.push_back(rows.count);
  return within;
}

// It has only what `upload_batch` reads.
TokenBatch tokens_in(const TokenBatch& batch, Range rows) {
  const auto of = [&](const std::vector<Index>& all) {
    return all.empty() ? all : std::vector(all.begin() + rows.first, all.begin() + rows.end());
  };
  TokenBatch own;
  own.tokens = of(batch.tokens);
  own.targets = of(batch.targets);
  own.positions = of(batch.positions);
  own.token_indices = of(batch.token_indices);
  own.document_offsets = offsets_within(batch.document_offsets, rows);
  own.longest_document = std::min(batch.longest_document, rows.count);
  for (const TokenBatch::Shifted& shifted : batch.mtp)
    own.mtp.push_back({of(shifted.tokens), of(shifted.targets), of(shifted.mask)});
  return own;
}

}  // namespace

std::vector<Index> ContextGroup::peers() const {
  std::vector<Index> others;
  for (Index rank = ranks_.first; rank < ranks_.end(); ++rank) {
    if (rank != rank_) others.push_back(rank);
  }
  return others;
}

Range ContextGroup::slice_of(const TokenBatch& batch) const {
  return even_part(std::max(std::ssize(batch.tokens), ranks_.count), ranks_.count,
                   rank_ - ranks_.first);
}

ContextGroup::Slice ContextGroup::cut(Context& context, Arena& arena,
                                      const TokenBatch& batch) const {
  const TokenBatch whole = padded_to(batch, ranks_.count);
  const Index tokens = std::ssize(whole.tokens);
  const Range rows = slice_of(batch);
  TokenBatch own = tokens_in(whole, rows);

  // The positions, the offsets and each MTP depth's mask have up to `tokens` entries, the padding's
  // mask one for each rank, and each edge's offsets one for each row. A list of offsets has one
  // more.
  IndexLists lists(arena, "split micro-batch",
                   (2 + std::ssize(whole.mtp)) * tokens + 1 + ranks_.count + 2 * (rows.count + 3));
  SequenceSplit::Whole described{std::ssize(batch.tokens),
                                 lists.add(whole.positions),
                                 {lists.add(whole.document_offsets), whole.longest_document},
                                 {Tensor()}};
  if (tokens > described.real_tokens) {
    std::vector<Index> mask(described.real_tokens, 1);
    mask.resize(tokens);
    described.masks[0] = lists.add(mask);
  }
  for (const TokenBatch::Shifted& shifted : whole.mtp)
    described.masks.push_back(lists.add(shifted.mask));

  const std::vector<Index>& offsets = own.document_offsets;
  const auto stretch = [&](Index first, Index end) -> SequenceSplit::Stretch {
    return {{first, end - first}, lists.add(offsets_within(offsets, {first, end - first}))};
  };
  const auto is_cut = [&](Index token) {
    return !std::ranges::binary_search(whole.document_offsets, token);
  };
  const Index first_end = offsets[1], last_start = offsets[offsets.size() - 2];
  const SequenceSplit::Edge start{is_cut(rows.first), stretch(0, first_end),
                                  stretch(first_end, rows.count)};
  const SequenceSplit::Edge end{is_cut(rows.end()), stretch(last_start, rows.count),
                                stretch(0, last_start)};
  lists.upload(context);
  return {std::move(own), {comm_, ranks_, rank_, std::move(described), start, end}};
}

void ContextGroup::publish_once(Context& context, Index own_routes, PassOutputs& outputs) const {
  const bool is_first = rank_ == ranks_.first;
  for (auto& [layer, moe] : outputs.moe) {
    if (!moe.dispatched_routes) moe.dispatched_routes = own_routes;
    if (!is_first) fill(context, moe.packed_report, 0);
  }
  if (!is_first) outputs.heads.clear();
}

}  // namespace turnout
