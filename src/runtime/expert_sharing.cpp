#include "runtime/expert_sharing.h"

#include <fmt/format.h>

#include <bit>
#include <ranges>

#include "nn/moe/nodes.h"
#include "ops/elementwise.h"

namespace turnout {
namespace {

// The copy of the same expert on the same holder in another plan, or null.
const ExpertCopy* counterpart_in(const std::vector<ExpertCopy>& plan, const ExpertCopy& copy) {
  const auto key = [](const ExpertCopy& each) { return std::pair(each.holder, each.expert); };
  const auto found = std::ranges::lower_bound(plan, key(copy), {}, key);
  return found != plan.end() && key(*found) == key(copy) ? &*found : nullptr;
}

}  // namespace

ExpertSharing::ExpertSharing(Context& context, Context& host_context, Communicator& comm,
                             Parameters& parameters, const MoeSpec& moe, const Layout& layout,
                             const Options& options)
    : context_(context),
      comm_(comm),
      parameters_(parameters),
      routing_(moe.router.training),
      precision_(options.precision),
      group_(layout.mesh.group(parameters.rank(), {Axis::expert})),
      position_(layout.mesh.index(parameters.rank(), Axis::expert)) {
  const Index groups = layout.stage_ranks() / std::ssize(group_);
  for (Weight& weight : parameters.weights()) {
    const Parameter& stack = *weight.parts.front();
    if (!stack.is_per_expert()) continue;
    const Index layer = stack.node.layer;
    const ExpertSplit split = split_with_copies(parameters, layer, moe.experts, options.copies);
    if (split.copies == 0) continue;
    if (!copies_.layers().contains(layer)) copies_.add({split, groups * options.cost});
    const Index own = weight.shape[0];
    if (own == 0) continue;
    const Room empty{&copies_.layers().at(layer), stack.is_on_host ? &host_context : &context, own};
    rooms_.try_emplace(layer, empty).first->second.stacks.push_back({&weight});
    weight.shape = weight.shape.with(0, own + split.copies);
  }
}

void ExpertSharing::allocate(Arena& state, Arena& host_state) {
  copies_.allocate(state);
  for (Room& room : std::views::values(rooms_)) {
    for (Stack& stack : room.stacks)
      allocate(room, stack, room.context == &context_ ? state : host_state);
    hold(room, 0);
  }
}

void ExpertSharing::allocate(Room& room, Stack& stack, Arena& arena) {
  const Weight& weight = *stack.weight;
  const Parameter& parameter = *weight.parts.front();
  if (weight.is_gathered) {
    const Shape shape = weight.shape.with(0, room.layer->split.copies);
    stack.values = arena.allocate(parameter.name, parameter.dtype(precision_), shape);
    if (weight.is_trained()) stack.gradients = arena.allocate(parameter.name, DType::f32, shape);
    return;
  }
  stack.values = weight.value;
  stack.gradients = weight.gradient;
  for (QuantizedPart& part : weight.parts.front()->quantized_parts) {
    if (!part.addresses) continue;
    const Weight& codes = parameters_.weight(part.codes);
    Stack& of_codes = *std::ranges::find(room.stacks, &codes, &Stack::weight);
    of_codes.mapped = &part;
    of_codes.addresses = part.addresses;
    for (Index i = room.own; i < codes.shape[0] && !context_.is_dry_run(); ++i)
      part.addresses.data<Index>()[i] = std::bit_cast<Index>(codes.value[i].data());
  }
}

void ExpertSharing::hold(Room& room, Index copies) {
  room.held = copies;
  const Index experts = room.own + copies;
  for (const auto& [weight, values, gradients, mapped, addresses] : room.stacks) {
    weight->shape = weight->shape.with(0, experts);
    if (weight->is_gathered) continue;
    if (values) weight->value = values.slice(0, 0, experts);
    if (gradients) weight->gradient = gradients.slice(0, 0, experts);
    if (mapped != nullptr) mapped->addresses = addresses.slice(0, 0, experts);
  }
}

Index ExpertSharing::count(Index layer) const {
  const auto found = copies_.layers().find(layer);
  return found == copies_.layers().end() ? 0 : std::ssize(found->second.copies);
}

bool ExpertSharing::uses_device_link() const {
  return !copies_.layers().empty() &&
         std::ranges::none_of(parameters_.all(), &Parameter::is_on_host);
}

// A dry run has no counts, and fills every slot.
void ExpertSharing::begin_step(std::span<const Index> counts, Index microbatches) {
  microbatches_ = microbatches;
  if (!context_.is_dry_run()) copies_.plan(context_, counts, routing_);
  for (Room& room : std::views::values(rooms_)) {
    hold(room, context_.is_dry_run()
                   ? room.layer->split.copies
                   : std::ranges::count(room.layer->copies, position_, &ExpertCopy::holder));
  }
}

void ExpertSharing::end_step() {
  microbatches_ = 0;
  for (Room& room : std::views::values(rooms_)) hold(room, 0);
}

ExpertSharing::Room* ExpertSharing::room_for(const Action& action) {
  if (microbatches_ == 0 || !action.node.is(kExpertsNode)) return nullptr;
  const auto found = rooms_.find(action.node.layer);
  return found == rooms_.end() ? nullptr : &found->second;
}

void ExpertSharing::before(const Action& action) {
  Room* room = room_for(action);
  if (room == nullptr || context_.is_dry_run()) return;
  if (action.phase == Phase::forward && action.microbatch == 0) send_weights(*room);
  if (room->held == 0 || !action.reads_weights()) return;
  for (const Stack& stack : room->stacks) {
    if (!stack.weight->is_gathered) continue;
    room->context->backend().stream().copy(stack.values.slice(0, 0, room->held),
                                           stack.weight->value.slice(0, room->own, room->held));
  }
}

void ExpertSharing::after(const Action& action) {
  const Room* room = room_for(action);
  if (room == nullptr || action.phase != Phase::backward_weights) return;
  for (const Stack& stack : room->stacks) {
    if (!stack.weight->is_gathered || !stack.gradients || room->held == 0) continue;
    copy(*room->context, stack.weight->gradient.slice(0, room->own, room->held),
         stack.gradients.slice(0, 0, room->held),
         action.microbatch == 0 ? Write::overwrite : Write::accumulate);
  }
  if (action.microbatch == microbatches_ - 1) return_gradients(*room);
}

// Slots follow from the plan alone, so that a resumed run has the same stacks, and a copy that
// stays may have to change its slot. Both plans are in the order of the experts, so nothing is
// overwritten if those that move down go lowest first, and those that move up highest first.
void ExpertSharing::shift_frozen_weights(const Room& room) const {
  std::vector<std::pair<Index, Index>> moves;
  for (const ExpertCopy& each : room.layer->copies) {
    const ExpertCopy* last = counterpart_in(room.resident, each);
    if (each.holder != position_ || last == nullptr || last->slot == each.slot) continue;
    moves.emplace(last->slot < each.slot ? moves.begin() : moves.end(), last->slot, each.slot);
  }
  for (const Stack& stack : room.stacks) {
    if (!stack.values || stack.weight->is_trained()) continue;
    const Tensor slots = room.slots_of(stack.values);
    for (const auto& [from, to] : moves)
      room.context->backend().stream().copy(slots[from], slots[to]);
  }
}

void ExpertSharing::send_weights(Room& room) {
  if (room.layer->copies.empty()) return;
  shift_frozen_weights(room);
  const ExpertSplit& split = room.layer->split;
  Exchange exchange{fmt::format("copying experts of layer {}", split.layer),
                    Channel::expert_copies};
  for (const ExpertCopy& each : room.layer->copies) {
    const auto& [expert, holder, slot, routes] = each;
    const Index owner = expert / split.per_rank, index = expert % split.per_rank;
    const bool is_new = counterpart_in(room.resident, each) == nullptr;
    for (const auto& [weight, values, gradients, mapped, addresses] : room.stacks) {
      if (!values || (!is_new && !weight->is_trained())) continue;
      if (holder == position_)
        exchange.receives.push_back({group_[owner], room.slots_of(values)[slot]});
      if (owner != position_) continue;
      Tensor value = weight->value[index];
      if (addresses)
        value = {std::bit_cast<void*>(addresses.data<Index>()[index]), value.dtype(),
                 value.shape()};
      exchange.sends.push_back({group_[holder], value});
    }
  }
  comm_.run(exchange);
  room.resident = room.layer->copies;
}

// One rank may lend to all the others. So that its buffer need not grow with them, the gradients
// return in rounds, in each of which an owner receives as many as it has slots.
void ExpertSharing::return_gradients(const Room& room) {
  const ExpertSplit& split = room.layer->split;
  Arena& workspace = room.context->workspace();
  const Arena::Scope scope(workspace);
  std::vector<std::pair<const Stack*, Tensor>> arriving;
  for (const Stack& stack : room.stacks) {
    if (!stack.gradients) continue;
    const Shape shape = stack.gradients.shape().with(0, split.copies);
    arriving.emplace_back(&stack, workspace.allocate("copies' gradients", DType::f32, shape));
  }

  std::vector<std::vector<ExpertCopy>> rounds;
  std::vector<Index> lent(split.expert_ranks());
  for (const ExpertCopy& each : room.layer->copies) {
    const Index round = lent[each.expert / split.per_rank]++ / split.copies;
    (round < std::ssize(rounds) ? rounds[round] : rounds.emplace_back()).push_back(each);
  }
  for (const std::vector<ExpertCopy>& round : rounds) {
    Exchange exchange{fmt::format("returning copies' gradients of layer {}", split.layer),
                      Channel::expert_copies};
    std::vector<Tensor> sums;
    for (Index received = 0; const auto& [expert, holder, slot, routes] : round) {
      const Index owner = expert / split.per_rank;
      for (const auto& [stack, terms] : arriving) {
        if (holder == position_)
          exchange.sends.push_back({group_[owner], room.slots_of(stack->gradients)[slot]});
        if (owner != position_) continue;
        exchange.receives.push_back({group_[holder], terms[received]});
        sums.push_back(stack->weight->gradient[expert % split.per_rank]);
      }
      if (owner == position_) ++received;
    }
    comm_.run(exchange);
    for (std::size_t i = 0; i < sums.size(); ++i)
      copy(*room.context, exchange.receives[i].data, sums[i], Write::accumulate);
  }
}

}  // namespace turnout
