#include "nn/module.h"
#include <algorithm>
#include "ops/elementwise.h"
#include "ops/linear.h"

namespace turnout {

ModuleScope ModuleScope::at(const NodeType& type) const {
  ModuleScope other = *this;
  other.node.type = &type;
  return other;
}

ModuleScope ModuleScope::within(std::string_view submodule) const {
  ModuleScope inner = *this;
  if (!submodule.empty()) inner.prefix.append(submodule) += '.';
  return inner;
}

WeightId ModuleScope::declare(ParameterSpec spec) const {
  spec.name.insert(0, prefix);
  return parameters.declare(node, {{std::move(spec)}});
}

Index ModuleScope::declare_rope(const RopeSpec& rope) const {
  if (std::ranges::count(ropes, rope) == 0) ropes.push_back(rope);
  return std::ranges::find(ropes, rope) - ropes.begin();
}

void sum_into_gradient(const Pass& pass, const Tensor& terms, WeightId vector) {
  const auto [gradient, write] = pass.parameters.gradient(vector);
  if (gradient) sum_columns(pass.context, terms, gradient, write);
}

Tensor branch_gradient(const Pass& pass) {
  const Tensor gradient = pass.rows(pass.transient, "branch.d_out", pass.residual.size(1));
  copy(pass.context, pass.residual, gradient);
  return gradient;
}

}  // namespace turnout
