#include "nn/moe/expert_copies.h"

#include <numeric>

#include "ops/permute.h"
#include "ops/route_pieces.h"
#include "ops/routing_capacity.h"

namespace turnout {
namespace {

// Routes past an expert's capacity are dropped before they cost anything.
std::vector<Index> kept_routes(std::span<const Index> counts, const RoutingOptions& routing) {
  const Index tokens = ceil_div(std::reduce(counts.begin(), counts.end()), routing.top_k);
  const Index capacity = capacity_of(routing, tokens, std::ssize(counts));
  std::vector<Index> kept(counts.begin(), counts.end());
  for (Index& count : kept) count = std::min(count, capacity);
  return kept;
}

// Writes the rows of ops/route_pieces.h, and returns their number. An expert's copies take the
// first tickets, each its share of the counted routes, and the owner takes any that are left.
Index fill_pieces(const ExpertCopies::Layer& layer, std::span<const Index> counts,
                  const Tensor& table) {
  const ExpertSplit& split = layer.split;
  std::vector<ExpertCopy> copies = layer.copies;
  std::ranges::stable_sort(copies, {}, &ExpertCopy::expert);
  Index rows = 0;
  auto copy = copies.begin();
  for (Index expert = 0; expert < split.experts; ++expert) {
    Index taken = 0;
    const auto add_piece = [&](Index position, Index index) {
      Index* piece = table.row<Index>(rows++);
      piece[0] = expert * kTickets + taken * kTickets / std::max<Index>(counts[expert], 1);
      piece[1] = position * split.places_per_rank() + index;
    };
    for (; copy != copies.end() && copy->expert == expert; ++copy) {
      add_piece(copy->holder, split.experts_at(copy->holder) + copy->slot);
      taken += copy->routes;
    }
    add_piece(expert / split.per_rank, expert % split.per_rank);
  }
  return rows;
}

}  // namespace

ExpertSplit split_with_copies(const Parameters& parameters, Index layer, Index experts,
                              Index copies) {
  const Index per_rank = parameters.experts_per_rank(layer);
  const Index of_others = per_rank > 0 ? std::max<Index>(experts - per_rank, 0) : 0;
  return {layer, experts, per_rank, std::min(copies, of_others)};
}

void ExpertCopies::allocate(Arena& arena) {
  if (layers_.empty()) return;
  Index most = 0;
  for (const auto& [number, layer] : layers_)
    most = std::max(most, layer.split.experts + layer.split.expert_ranks() * layer.split.copies);
  tables_ = arena.allocate("pieces of experts", DType::i64, {layers_.rbegin()->first + 1, most, 2});
}

void ExpertCopies::plan(Context& context, std::span<const Index> counts,
                        const RoutingOptions& routing) {
  std::vector<Index> tables;
  for (auto& [number, layer] : layers_) {
    const ExpertSplit& split = layer.split;
    const auto kept = kept_routes(counts.subspan(number * split.experts, split.experts), routing);
    layer.copies = plan_expert_copies(kept, {split.per_rank, split.copies, layer.cost});
    if (layer.copies.empty()) continue;
    tables.resize(tables_.elements());
    layer.pieces =
        fill_pieces(layer, kept, Tensor(tables.data(), DType::i64, tables_.shape())[number]);
  }
  if (!tables.empty())
    context.backend().upload({tables.data(), DType::i64, tables_.shape()}, tables_);
}

const ExpertCopies::Layer* ExpertCopies::used_in(const Pass& pass, Index layer) const {
  const auto found = layers_.find(layer);
  if (found == layers_.end() || pass.purpose != Purpose::train) return nullptr;
  return pass.context.is_dry_run() || !found->second.copies.empty() ? &found->second : nullptr;
}

Tensor ExpertCopies::places_of(const Pass& pass, const Layer& layer, const Tensor& chosen) const {
  const Tensor places = pass.transient.allocate("dispatch.places", DType::i64, chosen.shape());
  const Tensor table = tables_[layer.split.layer];
  place_routes(pass.context, chosen,
               pass.context.is_dry_run() ? table : table.slice(0, 0, layer.pieces),
               pass.routing.rng.first_token, places);
  return places;
}

}  // namespace turnout
