#include "nn/parameters.h"

#include <algorithm>
#include <utility>
#include "core/error.h"

namespace turnout {

Phase Weight::gradient_phase() const {
  const Parameter& first = *parts.front();
  const bool is_deferred = first.has_deferred_gradient && first.node.type->defers_weight_gradient;
  return is_deferred ? Phase::backward_weights : Phase::backward_input;
}

bool Weight::is_trained() const { return std::ranges::any_of(parts, &Parameter::is_trained); }

WeightId Parameters::add(NodeId node, std::vector<Parameter*> parts) {
  weights_.push_back({std::move(parts)});
  return by_node_[node].emplace_back(static_cast<WeightId>(weights_.size() - 1));
}

WeightId Parameters::declare(NodeId node, std::vector<Parameter> parts) {
  std::vector<Parameter*> declared;
  for (Parameter& part : parts) {
    expect(std::ssize(part.axes) == part.shape.ndim());
    part.node = node;
    declared.push_back(&parameters_.emplace_back(std::move(part)));
  }
  return add(node, std::move(declared));
}

WeightId Parameters::declare_tied_use(NodeId node, WeightId first) {
  Parameter* tied_to = weight(first).parts.front();
  const ParameterSpec& spec = *tied_to;
  return add(node, {&tied_uses_.emplace_back(Parameter{spec, node, {}, tied_to})});
}

void Parameters::use_again(NodeId node, WeightId id) { by_node_[node].push_back(id); }

void Parameters::add_alias(WeightId id, const Alias& alias) {
  Parameter* parameter = weight(id).parts.front();
  (parameter->tied_to != nullptr ? parameter->tied_to : parameter)->aliases.push_back(alias);
}

// A layer is expert-parallel if all its per-expert tensors give each rank the same whole experts.
void Parameters::find_expert_parallel_layers(const Mesh& mesh) {
  for (const Parameter& stack : parameters_) {
    if (!stack.is_per_expert()) continue;
    const Index each = turnout::experts_per_rank(mesh, stack.shape[0], stack.sharding.spec);
    Index& agreed = experts_per_rank_.emplace(stack.node.layer, each).first->second;
    if (agreed != each) agreed = 0;
  }
}

void Parameters::freeze(const FinetuneSpec& finetune) {
  for (Parameter& parameter : parameters_) parameter.is_frozen = finetune.freezes(parameter);
  for (Parameter& use : tied_uses_) use.is_frozen = use.tied_to->is_frozen;
  finetune.check(parameters_);
}

// Unless a pattern names an adapter, it is sharded as its matrix is, but never along LoRA's rank.
// Token rows are too few to shard.
void Parameters::choose_shardings(const Layout& layout) {
  const auto names_adapters = [](const auto& rule) {
    return rule.first.find("lora") != std::string::npos ||
           rule.first.find("trainable_tokens") != std::string::npos;
  };
  const auto plan_for = [&](bool are_adapters) {
    std::vector<NamedShape> shapes;
    for (const Parameter& each : parameters_) {
      if ((each.adapts != nullptr) == are_adapters)
        shapes.push_back({each.name, each.shape, each.axes});
    }
    ShardingRules rules = layout.sharding;
    if (std::ranges::count(parameters_, Role::lora_a, &Parameter::role) > 0) {
      std::erase_if(rules.patterns,
                    [&](const auto& rule) { return names_adapters(rule) != are_adapters; });
    }
    return shapes.empty() ? std::vector<Sharding>() : plan_sharding(shapes, rules, layout.mesh);
  };
  const std::vector<Sharding> of_model = plan_for(false), of_adapters = plan_for(true);
  auto next_of_model = of_model.begin(), next_of_adapters = of_adapters.begin();
  for (Parameter& parameter : parameters_) {
    parameter.sharding = *(parameter.adapts == nullptr ? next_of_model : next_of_adapters)++;
    if (parameter.adapts == nullptr || parameter.sharding.origin == Sharding::Origin::given)
      continue;
    parameter.sharding = parameter.adapts->sharding;
    PartitionSpec& spec = parameter.sharding.spec;
    if (parameter.role == Role::token_rows) {
      spec = PartitionSpec(2);
    } else {
      spec[parameter.index_of(LogicalAxis::lora_rank)].clear();
    }
  }
}

void Parameters::place(const Layout& layout, Index rank) {
  rank_ = rank;
  choose_shardings(layout);
  find_expert_parallel_layers(layout.mesh);

  std::map<std::pair<const Parameter*, Index>, const Parameter*> first_on_stage;
  for (Weight& each : weights_) {
    Index rows = 0;
    for (Parameter* part : each.parts) {
      const Parameter* source = part->tied_to != nullptr ? part->tied_to : part;
      const Index stage = layout.pipeline.stage_of(part->node);
      const bool is_expert_parallel =
          part->is_per_expert() && experts_per_rank(part->node.layer) > 0;
      const Sharding& sharding = (part->encodes != nullptr ? part->encodes : source)->sharding;
      part->placement = {layout.mesh, part->shape, sharding.spec, stage, is_expert_parallel};
      part->is_on_host = layout.experts_on_host && part->is_per_expert();
      part->owned = part->placement.owned(rank);
      const auto [first, is_first] = first_on_stage.emplace(std::pair(source, stage), part);
      if (!is_first) part->value_source = first->second;
      rows += part->placement.used(rank).range(0).count;
      each.is_gathered |= !part->quantized && part->placement.shard_count() > 1;
    }
    each.shape = each.parts.front()->shape.with(0, rows);
  }
}

void Parameters::allocate(Backend& backend, Arena& arena, DType precision, bool for_training,
                          bool on_host) {
  for (Weight& each : weights_) {
    if (each.parts.front()->is_on_host != on_host) continue;
    for (Parameter* part : each.parts) part->backend = &backend;
    if (!each.is_quantized()) allocate(arena, each, precision, for_training);
  }
  for (Parameter& parameter : parameters_) {
    if (parameter.is_on_host == on_host) allocate_addresses(arena, parameter);
  }
}

void Parameters::allocate(Arena& arena, Weight& weight, DType precision, bool for_training) const {
  const Parameter& first = *weight.parts.front();
  const DType dtype = first.dtype(precision);
  Index elements = 0;
  for (const Parameter* part : weight.parts) elements += part->placement.stored(rank_).elements();
  // Its shape may end with room for copies of other ranks' experts.
  if (!weight.is_gathered) elements = weight.shape.elements();
  const Tensor values = first.value_source != nullptr
                            ? first.value_source->value.flattened()
                            : arena.allocate(first.name, dtype, {elements});
  const Tensor gradients = for_training && weight.is_trained()
                               ? arena.allocate(first.name, DType::f32, {elements})
                               : Tensor();
  for (Index at = 0; Parameter* part : weight.parts) {
    const Shape shape = part->placement.stored(rank_).shape();
    part->value = values.slice(0, at, shape.elements()).reshaped(shape);
    if (gradients && part->is_trained())
      part->gradient = gradients.slice(0, at, shape.elements()).reshaped(shape);
    const bool has_copy = part->gradient && dtype != DType::f32 && part->tied_to == nullptr;
    part->master = has_copy ? arena.allocate(part->name, DType::f32, {part->owned.count})
                            : part->owned_part(part->value);
    at += shape.elements();
  }
  if (weight.is_gathered) return;
  weight.value = values.reshaped(weight.shape);
  if (gradients) weight.gradient = gradients.reshaped(weight.shape);
}

Index Parameters::count() const {
  Index total = 0;
  for (const Parameter& parameter : parameters_) {
    if (parameter.adapts == nullptr) total += parameter.shape.elements();
  }
  return total;
}

Index Parameters::trained_count() const {
  Index total = 0;
  for (const Parameter& parameter : parameters_) {
    if (parameter.is_trained()) total += parameter.shape.elements();
  }
  return total;
}

Index Parameters::stored_count() const {
  Index total = 0;
  for (const Weight& each : weights_) {
    for (const Parameter* part : each.parts) {
      if (part->value_source == nullptr && part->encodes == nullptr)
        total += part->placement.stored(rank_).elements();
    }
  }
  return total;
}

Index Parameters::experts_per_rank(Index layer) const {
  const auto found = experts_per_rank_.find(layer);
  return found == experts_per_rank_.end() ? 0 : found->second;
}

void Parameters::describe(ModelGraph& graph) const {
  for (const auto& [layer, each] : experts_per_rank_) {
    if (each > 0) graph.expert_parallel_layers.insert(layer);
  }
  for (const auto& [node, ids] : by_node_) {
    for (const WeightId id : ids) {
      if (weight(id).is_gathered) graph.sharded.insert(node);
      for (const Parameter* part : weight(id).parts) {
        if (part->is_on_host) graph.host_layers.insert(node.layer);
        if (part->is_trained() && part->placement.replicas() > 1)
          graph.replicated.insert(part->node);
      }
    }
  }
}

const std::vector<WeightId>& Parameters::at(NodeId node) const {
  static const std::vector<WeightId> none;
  const auto found = by_node_.find(node);
  return found == by_node_.end() ? none : found->second;
}

GradientTarget Parameters::gradient(WeightId id) {
  const bool written = std::exchange(weight(id).gradient_written, true);
  return {weight(id).gradient, written ? Write::accumulate : Write::overwrite};
}

}  // namespace turnout
