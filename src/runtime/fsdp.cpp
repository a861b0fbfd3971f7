#include "runtime/fsdp.h"

#include <algorithm>
#include <utility>

#include "comm/device_link.h"
#include "core/error.h"
#include "ops/elementwise.h"

namespace turnout {
namespace {

// Gives each of a weight's parameters with its rows of `whole`.
template <class Visit>
void for_each_part(const Weight& weight, const Tensor& whole, Index rank, const Visit& visit) {
  for (Index row = 0; const Parameter* part : weight.parts) {
    const Index rows = part->placement.used(rank).range(0).count;
    visit(*part, whole.slice(0, row, rows));
    row += rows;
  }
}

Tensor stored_by(Index peer, const Parameter& parameter, const Tensor& used) {
  return parameter.placement.stored(peer).view(used, parameter.placement.used(peer));
}

Tensor owned_by(Index peer, const Parameter& parameter, const Tensor& stored) {
  const Range owned = parameter.placement.owned(peer);
  return stored.flattened().slice(0, owned.first, owned.count);
}

}  // namespace

Fsdp::Fsdp(Context& context, Communicator& comm, Parameters& parameters, const Mesh& mesh,
           const BufferBytes& reserved)
    : context_(context),
      comm_(comm),
      parameters_(parameters),
      mesh_(mesh),
      rank_(parameters.rank()) {
  for (const Index bytes : reserved) {
    buffers_.emplace_back(Buffer{context.new_arena()}).arena.reserve(bytes);
  }
}

std::vector<Index> Fsdp::peers() const {
  std::set<Index> peers;
  for (const Weight& weight : parameters_.weights()) {
    if (!serves(weight)) continue;
    for (const Parameter* part : weight.parts) {
      const Parameter* tied_to = part->tied_to;
      if (tied_to != nullptr && tied_to->placement.is_on(rank_)) peers.insert(counterpart(*part));
      if (!part->placement.is_on(rank_)) continue;
      if (tied_to != nullptr) peers.insert(counterpart(*tied_to));
      std::ranges::copy(shard_group_of(*part), std::inserter(peers, peers.end()));
      std::ranges::copy(other_replicas_of(*part), std::inserter(peers, peers.end()));
    }
  }
  peers.erase(rank_);
  return {peers.begin(), peers.end()};
}

// Slices are contiguous if only the first axis is split.
Tensor Fsdp::staging_for(std::span<Weight* const> weights, Arena& arena, bool of_gradients) const {
  if (!context_.backend().has_peer_groups()) return {};
  Index bytes = 0;
  for (const Weight* weight : weights) {
    for (const Parameter* part : weight->parts) {
      const Shape used = part->placement.used(rank_).shape();
      if (part->value.shape().with(0, used[0]) == used) continue;
      const Index element = size_of(of_gradients ? DType::f32 : part->value.dtype());
      bytes += used.elements() * element + part->placement.shard_count() * staging_bytes(1);
    }
  }
  return bytes > 0 ? arena.allocate("packed slices", DType::i64, {ceil_div(bytes, 8)}) : Tensor();
}

std::vector<Index> Fsdp::shard_group_of(const Parameter& parameter) const {
  if (context_.is_dry_run()) return {};
  return parameter.placement.shard_group_of(rank_);
}

std::vector<Index> Fsdp::other_replicas_of(const Parameter& parameter) const {
  if (context_.is_dry_run()) return {};
  std::vector<Index> replicas = parameter.placement.replicas_of(rank_);
  std::erase(replicas, rank_);
  return replicas;
}

Index Fsdp::counterpart(const Parameter& on_other_stage) const {
  return mesh_.moved(rank_, Axis::stage, on_other_stage.placement.stage());
}

void Fsdp::drain(Buffer& buffer) {
  buffer.pending.wait();
  for (const auto& [target, terms, first_write] : std::exchange(buffer.sums, {})) {
    for (Index i = 0; i < terms.size(0) && !context_.is_dry_run(); ++i) {
      copy(context_, terms[i], target.flattened(), i == 0 ? first_write : Write::accumulate);
    }
  }
  buffer.arena.clear();
}

void Fsdp::all_gather(NodeId node) {
  await_updated(node);
  Buffer& values = buffer_for(node, kValues);
  drain(values);
  Exchange exchange{name_of(Action{Phase::all_gather, node}), Channel::weights};
  std::vector<Weight*> gathered;
  for (const WeightId id : parameters_.at(node)) {
    Weight& weight = parameters_.weight(id);
    if (!weight.is_gathered || !serves(weight)) continue;
    gathered.push_back(&weight);
    const Parameter& first = *weight.parts.front();
    weight.value = values.arena.allocate(first.name, first.value.dtype(), weight.shape);
    for_each_part(weight, weight.value, rank_, [&](const Parameter& part, const Tensor& used) {
      for (const Index peer : shard_group_of(part)) {
        exchange.sends.push_back({peer, part.value});
        exchange.receives.push_back({peer, stored_by(peer, part, used)});
      }
    });
  }
  exchange.staging = staging_for(gathered, values.arena, false);
  values.pending = comm_.start(exchange);
}

Fsdp::Buffer& Fsdp::gradient_buffer(const Action& action) {
  return buffer_for(action.node,
                    action.phase == Phase::backward_weights ? kLateGradients : kEarlyGradients);
}

std::vector<Weight*> Fsdp::sharded_gradients_of(const Action& action) {
  std::vector<Weight*> written;
  for (const WeightId id : parameters_.at(action.node)) {
    Weight& weight = parameters_.weight(id);
    if (serves(weight) && weight.is_gathered && weight.is_trained() &&
        weight.gradient_phase() == action.phase) {
      written.push_back(&weight);
    }
  }
  return written;
}

void Fsdp::prepare(const Action& action) {
  if (is_alone()) return;
  await_updated(action.node);
  if (action.reads_weights()) buffer_for(action.node, kValues).pending.wait();
  const std::vector<Weight*> written = sharded_gradients_of(action);
  if (!written.empty()) drain(gradient_buffer(action));
  for (Weight* weight : written) {
    weight->gradient =
        gradient_buffer(action).arena.allocate(weight->parts[0]->name, DType::f32, weight->shape);
    weight->gradient_written = false;
  }
}

void Fsdp::reduce_scatter_shards(const Action& action) {
  if (is_alone()) return;
  const std::vector<Weight*> written = sharded_gradients_of(action);
  if (written.empty()) return;
  Buffer& gradients = gradient_buffer(action);
  Exchange exchange{"reduce-scatter after " + name_of(action), Channel::gradients};
  for (const Weight* weight : written) {
    expect(weight->gradient_written);
    for_each_part(*weight, weight->gradient, rank_, [&](const Parameter& part, const Tensor& used) {
      if (!part.gradient) return;
      const Tensor terms = gradients.arena.allocate(
          part.name, DType::f32, {part.placement.shard_count(), part.gradient.elements()});
      for (Index i = 0; const Index peer : shard_group_of(part)) {
        exchange.sends.push_back({peer, stored_by(peer, part, used)});
        exchange.receives.push_back({peer, terms[i++].reshaped(part.gradient.shape())});
      }
      const bool is_first = scattered_.insert(&part).second;
      gradients.sums.push_back(
          {part.gradient, terms, is_first ? Write::overwrite : Write::accumulate});
    });
  }
  exchange.staging = staging_for(written, gradients.arena, true);
  gradients.pending = comm_.start(exchange);
}

void Fsdp::reduce_scatter_replicas(NodeId node) {
  for (const Use use : {kEarlyGradients, kLateGradients, kReductions}) drain(buffer_for(node, use));
  Buffer& reductions = buffer_for(node, kReductions);
  Exchange exchange{name_of(Action{Phase::reduce_scatter, node}), Channel::gradients};
  for (const WeightId id : parameters_.at(node)) {
    for (const Parameter* part : parameters_.weight(id).parts) {
      if (!part->gradient || part->node != node || !serves(*part)) continue;
      const Tensor terms = reductions.arena.allocate(
          part->name, DType::f32, {part->placement.replicas() - 1, part->owned.count});
      for (Index i = 0; const Index peer : other_replicas_of(*part)) {
        exchange.sends.push_back({peer, owned_by(peer, *part, part->gradient)});
        exchange.receives.push_back({peer, terms[i++]});
      }
      reductions.sums.push_back({part->owned_part(part->gradient), terms, Write::accumulate});
    }
  }
  reductions.pending = comm_.start(exchange);
}

void Fsdp::finish_gradients() {
  for (Buffer& each : buffers_) drain(each);
  for (Weight& weight : parameters_.weights()) {
    if (!serves(weight)) continue;
    const Parameter& first = *weight.parts.front();
    expect(std::exchange(weight.gradient_written, false) || !weight.is_trained() ||
           !first.placement.is_on(rank_));
  }
  scattered_.clear();
  sum_tied_gradients();
}

// All uses of a parameter are split alike, so a rank owns the same part as its counterpart.
void Fsdp::sum_tied_gradients() {
  for (const Parameter& use : parameters_.tied_uses()) {
    if (use.is_frozen || !serves(use)) continue;
    const Parameter& tied_to = *use.tied_to;
    const Tensor own_term = use.owned_part(use.gradient);
    Buffer& reductions = buffers_[kReductions];
    Exchange exchange{"summing the uses of " + use.name, Channel::gradients};
    if (tied_to.placement.is_on(rank_)) {
      const Shape shape{1, tied_to.owned.count};
      const bool is_here = use.placement.is_on(rank_);
      const Tensor term = is_here ? own_term.reshaped(shape)
                                  : reductions.arena.allocate(use.name, DType::f32, shape);
      if (!is_here) exchange.receives.push_back({counterpart(use), term[0]});
      reductions.sums.push_back({tied_to.owned_part(tied_to.gradient), term, Write::accumulate});
    } else if (use.placement.is_on(rank_)) {
      exchange.sends.push_back({counterpart(tied_to), own_term});
    }
    if (!context_.is_dry_run()) comm_.run(exchange);
    drain(reductions);
  }
}

// Each rank loads all that it stores of a quantised parameter. Every replica moves a router's
// balancing bias by itself, which it may do while the exchanges are in flight.
bool Fsdp::shares(const Parameter& parameter, Which which) const {
  return serves(parameter) && parameter.value_source == nullptr && !parameter.quantized &&
         parameter.encodes == nullptr && (which == Which::all || parameter.is_trained());
}

Exchange Fsdp::tied_weights(Which which) const {
  Exchange exchange{"sharing tied weights", Channel::weights};
  for (const Parameter& use : parameters_.tied_uses()) {
    const Parameter& tied_to = *use.tied_to;
    if (!shares(use, which)) continue;
    if (tied_to.placement.is_on(rank_)) {
      exchange.sends.push_back({counterpart(use), tied_to.owned_part(tied_to.value)});
    } else if (use.placement.is_on(rank_)) {
      exchange.receives.push_back({counterpart(tied_to), use.owned_part(use.value)});
    }
  }
  return exchange;
}

std::vector<std::pair<NodeId, Exchange>> Fsdp::replicated_weights(Which which) const {
  std::vector<std::pair<NodeId, Exchange>> exchanges;
  std::map<NodeId, std::size_t> places;
  for (const Weight& weight : parameters_.weights()) {
    for (const Parameter* part : weight.parts) {
      if (!shares(*part, which) || !part->placement.is_on(rank_)) continue;
      for (const Index peer : other_replicas_of(*part)) {
        const auto [place, is_new] = places.emplace(part->node, exchanges.size());
        if (is_new) {
          const std::string name = name_of(Action{Phase::all_gather, part->node});
          exchanges.push_back({part->node, {name + ", after the update", Channel::weights}});
        }
        Exchange& exchange = exchanges[place->second].second;
        exchange.sends.push_back({peer, part->owned_part(part->value)});
        exchange.receives.push_back({peer, owned_by(peer, *part, part->value)});
      }
    }
  }
  std::ranges::stable_sort(exchanges, {},
                           [](const auto& each) { return each.first.type->position; });
  return exchanges;
}

// All ranks start these in one order, and before any transfer of the next step, as a DeviceLink
// requires.
void Fsdp::all_gather_updated(Which which) {
  if (is_alone()) return;
  await_updated();
  tied_weights_ = comm_.start(tied_weights(which));
  for (const auto& [node, exchange] : replicated_weights(which)) {
    await_tied_weights(node);  // Its replicas get what this rank gets from the other stage.
    updated_weights_[node] = comm_.start(exchange);
  }
  if (which == Which::all) await_updated();
}

Index Fsdp::updated_bytes() const {
  Index bytes = 0;
  const auto add = [&](const Exchange& exchange) {
    for (const Message& send : exchange.sends) bytes += send.data.bytes();
  };
  add(tied_weights(Which::unfrozen));
  for (const auto& [node, exchange] : replicated_weights(Which::unfrozen)) add(exchange);
  return bytes;
}

void Fsdp::await_tied_weights(NodeId node) {
  for (const WeightId id : parameters_.at(node)) {
    if (parameters_.weight(id).parts.front()->tied_to != nullptr) tied_weights_.wait();
  }
}

// A node may use a weight that another declared, or the memory of a tied one.
void Fsdp::await_updated(NodeId node) {
  await_tied_weights(node);
  if (updated_weights_.empty()) return;
  for (const WeightId id : parameters_.at(node)) {
    for (const Parameter* part : parameters_.weight(id).parts) {
      const Parameter& holder = part->value_source != nullptr ? *part->value_source : *part;
      if (auto exchange = updated_weights_.extract(holder.node)) exchange.mapped().wait();
    }
  }
}

void Fsdp::await_updated() {
  tied_weights_.wait();
  for (auto& [node, pending] : updated_weights_) pending.wait();
  updated_weights_.clear();
}

Fsdp::BufferBytes Fsdp::peak_bytes() const {
  BufferBytes bytes{};
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = buffers_[i].arena.peak_bytes();
  return bytes;
}

void Fsdp::poison() {
  for (Buffer& each : buffers_) each.arena.poison();
}

}  // namespace turnout
