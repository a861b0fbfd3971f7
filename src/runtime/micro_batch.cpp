#include "runtime/micro_batch.h"

#include <algorithm>
#include <numeric>

namespace turnout {
namespace {

// The padding token's embedding gets no gradient, as in PyTorch.
std::vector<Index> trained_rows_of(const TokenBatch& batch, const ModelSpec& spec) {
  const auto found = spec.finetune.trained_tokens.find(spec.embedding_name());
  if (found == spec.finetune.trained_tokens.end()) return {};
  std::map<Index, Index> row_of;
  for (Index row = 0; const Index id : found->second) row_of[id] = row++;
  row_of.erase(spec.padding_token);
  std::vector<Index> rows;
  rows.reserve(batch.tokens.size());
  for (const Index id : batch.tokens)
    rows.push_back(row_of.contains(id) ? row_of[id] : std::ssize(found->second));
  return rows;
}

// A batch that is not the sampler's takes as much memory, so that a dry run counts it.
std::vector<Index> token_indices_of(const TokenBatch& batch, const ModelSpec& spec) {
  if (spec.finetune.lora_dropout == 0) return {};
  if (!batch.token_indices.empty()) return batch.token_indices;
  std::vector<Index> indices(batch.tokens.size());
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

std::vector<Index> read_indices_of(const TokenBatch& batch) {
  const Index tokens = std::ssize(batch.tokens);
  std::vector<Index> indices(tokens, tokens);
  if (!batch.cache_slots.empty()) {
    for (const Index end : std::span(batch.document_offsets).subspan(1)) indices[end - 1] = end - 1;
    return indices;
  }
  const std::vector<Index>& targets = batch.mtp.empty() ? batch.targets : batch.mtp.back().targets;
  for (Index token = 0; token < tokens; ++token) {
    if (targets[token] != kNoTarget) indices[token] = token;
  }
  return indices;
}

}  // namespace

Tensor IndexLists::add(const std::vector<Index>& values) {
  packed_.insert(packed_.end(), values.begin(), values.end());
  return room_.slice(0, std::ssize(packed_) - std::ssize(values), std::ssize(values));
}

void IndexLists::upload(Context& context) {
  if (context.is_dry_run()) return;
  const Index count = std::ssize(packed_);
  context.backend().upload({packed_.data(), DType::i64, {count}}, room_.slice(0, 0, count));
}

MicroBatch upload_batch(Context& context, Arena& arena, const TokenBatch& batch,
                        const ModelSpec& spec) {
  const std::vector<Index> trained_rows = trained_rows_of(batch, spec);
  const std::vector<Index> token_indices = token_indices_of(batch, spec);
  const Index tokens = std::ssize(batch.tokens);
  // The model has six lists of up to `tokens` entries, though the offsets may have one more, and
  // each MTP depth has four.
  IndexLists lists(arena, "micro-batch",
                   (6 + 4 * std::ssize(batch.mtp)) * tokens + 1 + std::ssize(trained_rows) +
                       std::ssize(token_indices));
  const auto add_targets = [&](const std::vector<Index>& ids) {
    std::vector<Index> scored;
    for (Index token = 0; token < tokens; ++token) {
      if (ids[token] != kNoTarget) scored.push_back(token);
    }
    return Targets{lists.add(ids), lists.add(scored)};
  };
  MicroBatch uploaded{lists.add(batch.tokens),
                      add_targets(batch.targets),
                      lists.add(batch.positions),
                      {lists.add(batch.document_offsets), batch.longest_document}};
  for (const TokenBatch::Shifted& shifted : batch.mtp) {
    uploaded.mtp.push_back(
        {lists.add(shifted.tokens), add_targets(shifted.targets), lists.add(shifted.mask)});
  }
  const std::vector<Index> read = read_indices_of(batch);
  uploaded.read = {lists.add(read), tokens - std::ranges::count(read, tokens)};
  if (!trained_rows.empty()) uploaded.trained_rows = lists.add(trained_rows);
  if (spec.finetune.lora_dropout > 0) uploaded.token_indices = lists.add(token_indices);
  lists.upload(context);
  return uploaded;
}

}  // namespace turnout
