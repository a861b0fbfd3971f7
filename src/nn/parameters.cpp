#include "nn/parameters.h"

#include <algorithm>
#include <utility>

namespace turnout {

Phase Weight::gradient_phase() const {
  const Parameter& first = *parts.front();
  const bool is_deferred = first.shape.ndim() > 1 && defers_weight_gradient(first.site.node);
  return is_deferred ? Phase::backward_weights : Phase::backward_input;
}

bool Weight::is_trained() const { return std::ranges::any_of(parts, &Parameter::is_trained); }

WeightId Parameters::add(NodeId site, std::vector<Parameter*> parts) {
  weights_.push_back({std::move(parts)});
  return by_site_[site].emplace_back(static_cast<WeightId>(weights_.size() - 1));
}

WeightId Parameters::declare(NodeId site, std::string name, const Shape& shape,
                             ParameterKind kind) {
  return add(site, {&parameters_.emplace_back(Parameter{std::move(name), shape, kind, site})});
}

WeightId Parameters::declare_stacked(NodeId site, std::vector<Parameter> parts) {
  std::vector<Parameter*> declared;
  for (Parameter& part : parts) {
    part.site = site;
    declared.push_back(&parameters_.emplace_back(std::move(part)));
  }
  return add(site, std::move(declared));
}

WeightId Parameters::declare_tied_use(NodeId site, WeightId first) {
  Parameter* original = weight(first).parts.front();
  return add(site, {&tied_uses_.emplace_back(Parameter{
                       original->name, original->shape, original->kind, site, {}, original})});
}

void Parameters::use_again(NodeId site, WeightId id) { by_site_[site].push_back(id); }

void Parameters::add_alias(WeightId id, const Alias& alias) {
  Parameter* parameter = weight(id).parts.front();
  (parameter->original != nullptr ? parameter->original : parameter)->aliases.push_back(alias);
}

// Tokens travel if both of a layer's stacks give each rank the same whole experts.
void Parameters::find_travelling_layers(const Mesh& mesh) {
  for (const Parameter& stack : parameters_) {
    if (stack.shape.ndim() < 3) continue;
    const Index each = turnout::experts_per_rank(mesh, stack.shape[0], stack.sharding.spec);
    Index& agreed = experts_per_rank_.emplace(stack.site.layer, each).first->second;
    if (agreed != each) agreed = 0;
  }
}

void Parameters::freeze(const FinetuneSpec& finetune) {
  for (Parameter& parameter : parameters_) parameter.is_frozen = finetune.freezes(parameter);
  for (Parameter& use : tied_uses_) use.is_frozen = use.original->is_frozen;
  finetune.check(parameters_);
}

// Unless a pattern names an adapter, it is split as its matrix is, but never along its rank. Token
// rows are too few to split.
void Parameters::choose_shardings(const Layout& layout) {
  const auto names_adapters = [](const auto& rule) {
    return rule.first.find("lora") != std::string::npos ||
           rule.first.find("trainable_tokens") != std::string::npos;
  };
  const auto plan_for = [&](bool are_adapters) {
    std::vector<NamedShape> shapes;
    for (const Parameter& each : parameters_) {
      if ((each.adapts != nullptr) == are_adapters) shapes.push_back({each.name, each.shape});
    }
    ShardingRules rules = layout.sharding;
    if (std::ranges::any_of(parameters_, &Parameter::is_lora_a)) {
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
    Spec& spec = parameter.sharding.spec;
    if (parameter.kind == ParameterKind::token_rows) {
      spec = Spec(2);
    } else {
      spec[parameter.shape.ndim() - (parameter.is_lora_a() ? 2 : 1)].clear();
    }
  }
}

void Parameters::place(const Layout& layout, Index rank) {
  rank_ = rank;
  choose_shardings(layout);
  find_travelling_layers(layout.mesh);

  std::map<std::pair<const Parameter*, Index>, const Parameter*> first_on_stage;
  for (Weight& each : weights_) {
    Index rows = 0;
    for (Parameter* part : each.parts) {
      const Parameter* source = part->original != nullptr ? part->original : part;
      const Index stage = layout.pipeline.stage_of(part->site);
      const bool travels = part->shape.ndim() == 3 && experts_per_rank(part->site.layer) > 0;
      part->placement = {layout.mesh, part->shape, source->sharding.spec, stage, travels};
      part->owned = part->placement.owned(rank);
      const auto [first, is_first] = first_on_stage.emplace(std::pair(source, stage), part);
      if (!is_first) part->value_source = first->second;
      rows += part->placement.used(rank).range(0).count;
      each.is_gathered |= part->placement.shard_count() > 1;
    }
    each.shape = each.parts.front()->shape.with(0, rows);
  }
}

void Parameters::allocate(Backend& backend, Arena& arena, DType precision, bool for_training) {
  for (Weight& each : weights_) {
    for (Parameter* part : each.parts) part->backend = &backend;
    allocate(arena, each, precision, for_training);
  }
}

void Parameters::allocate(Arena& arena, Weight& weight, DType precision, bool for_training) const {
  const Parameter& first = *weight.parts.front();
  const DType dtype = first.dtype(precision);
  Index elements = 0;
  for (const Parameter* part : weight.parts) elements += part->placement.stored(rank_).elements();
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
    const bool has_copy = part->gradient && dtype != DType::f32 && part->original == nullptr;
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
      if (part->value_source == nullptr) total += part->placement.stored(rank_).elements();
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
  for (const auto& [site, ids] : by_site_) {
    for (const WeightId id : ids) {
      if (weight(id).is_gathered) graph.gathered.insert(site);
      for (const Parameter* part : weight(id).parts) {
        if (part->is_trained() && part->placement.replicas() > 1) graph.reduced.insert(part->site);
      }
    }
  }
}

const std::vector<WeightId>& Parameters::at(NodeId site) const {
  static const std::vector<WeightId> none;
  const auto found = by_site_.find(site);
  return found == by_site_.end() ? none : found->second;
}

GradientTarget Parameters::gradient(WeightId id) {
  const bool written = std::exchange(weight(id).gradient_written, true);
  return {weight(id).gradient, written ? Write::accumulate : Write::overwrite};
}

}  // namespace turnout
