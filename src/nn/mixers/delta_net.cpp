#include "nn/mixers/delta_net.h"

#include <numeric>
#include "ops/elementwise.h"
#include "ops/pointwise.h"

namespace turnout {
namespace {

Linear::Layout delta_net_input(const DeltaNetSpec& spec, Index hidden) {
  const Index channels = spec.shape.channels(), z = spec.shape.value_width();
  const Index heads = spec.shape.heads;
  if (spec.packs_by_key_head)
    return {{{"in_proj_qkvz", channels + z}, {"in_proj_ba", 2 * heads}}, hidden};
  return {{{"in_proj_qkv", channels}, {"in_proj_z", z}, {"in_proj_b", heads}, {"in_proj_a", heads}},
          hidden};
}

}  // namespace

DeltaNet::DeltaNet(const ModuleScope& scope, const DeltaNetSpec& spec)
    : shape_(spec.shape),
      packs_by_key_head_(spec.packs_by_key_head),
      input_(scope, delta_net_input(spec, scope.hidden)),
      core_(scope, {spec.shape}),
      norm_(scope, "norm", shape_.value_dim, {static_cast<float>(spec.norm_epsilon)}),
      output_(scope, {{{"out_proj", scope.hidden}}, shape_.value_width()}) {}

RecurrentCore::Inputs DeltaNet::core_inputs(const Tensor& projected) const {
  const Index b = shape_.channels() + shape_.value_width();
  return {projected.slice(1, 0, shape_.channels()),
          projected.slice(1, b + shape_.heads, shape_.heads), projected.slice(1, b, shape_.heads)};
}

Tensor DeltaNet::z_in(const Tensor& projected) const {
  return projected.slice(1, shape_.channels(), shape_.value_width()).by_head(shape_.heads);
}

// Qwen3-Next has each key head's q, k, v and z together, and after all those, each one's b and a.
void DeltaNet::for_each_part(const Tensor& packed, const Tensor& plain,
                             FunctionRef<void(const Tensor&, const Tensor&)> visit) const {
  const Index keys = shape_.key_width(), values = shape_.value_width(), groups = shape_.key_heads;
  Index first = 0;
  for (const std::vector<Index>& widths :
       {std::vector{keys, keys, values, values}, {shape_.heads, shape_.heads}}) {
    const Index start = first, all = std::accumulate(widths.begin(), widths.end(), Index{0});
    for (const Index width : widths) {
      visit(packed.slice(1, start, all)
                .by_head(groups)
                .slice(2, (first - start) / groups, width / groups),
            plain.slice(1, first, width).by_head(groups));
      first += width;
    }
  }
}

void DeltaNet::forward(const Pass& pass, SavedState& saved, const Tensor& input) const {
  auto& state = saved.as<State>();
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  state.projected = pass.rows(pass.saved, "delta_net.projected", input_.output_width());
  if (packs_by_key_head_) {
    const Arena::Scope packed_scope(workspace);
    const Tensor packed = pass.rows(workspace, "delta_net.packed", input_.output_width());
    input_.forward(pass, state.input, input, packed);
    for_each_part(packed, state.projected,
                  [&](const Tensor& from, const Tensor& to) { copy_part(pass.context, from, to); });
  } else {
    input_.forward(pass, state.input, input, state.projected);
  }
  const Tensor gated = pass.rows(pass.saved, "delta_net.gated", shape_.value_width());
  core_.forward(pass, state.core, core_inputs(state.projected), gated);
  state.normed = norm_.forward_heads(pass, gated.by_head(shape_.heads));
  pointwise_forward(pass.context, {Pointwise::Function::silu},
                    {z_in(state.projected), state.normed.out}, gated.by_head(shape_.heads));
  output_.forward(pass, state.output, gated, pass.residual, Write::accumulate);
}

void DeltaNet::backward_input(const Pass& pass, SavedState& saved, const Tensor& d_out,
                              const Tensor& d_input) const {
  auto& state = saved.as<State>();
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  const auto like_projected = [&](Arena& arena) {
    return pass.rows(arena, "delta_net.d_projected", input_.output_width());
  };
  const Tensor d_projected = like_projected(pass.transient);
  const Tensor d_plain = packs_by_key_head_ ? like_projected(workspace) : d_projected;
  const Tensor d_rows = pass.rows(workspace, "delta_net.d_gated", shape_.value_width());
  const Tensor d_heads = d_rows.by_head(shape_.heads);
  output_.backward_input(pass, state.output, d_out, d_rows);
  pointwise_backward(pass.context, {Pointwise::Function::silu},
                     {z_in(state.projected), state.normed.out}, d_heads, {z_in(d_plain), d_heads});
  norm_.backward_heads(pass, state.normed, d_heads, d_heads);
  core_.backward(pass, state.core, core_inputs(state.projected), d_rows, core_inputs(d_plain));
  if (packs_by_key_head_) {
    for_each_part(d_projected, d_plain,
                  [&](const Tensor& to, const Tensor& from) { copy_part(pass.context, from, to); });
  }
  input_.backward_input(pass, state.input, d_projected, d_input);
}

void DeltaNet::backward_weights(const Pass& pass, SavedState& saved) const {
  const auto& state = saved.as<State>();
  output_.backward_weights(pass, state.output);
  input_.backward_weights(pass, state.input);
}

}  // namespace turnout
