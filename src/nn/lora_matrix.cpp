#include "nn/lora_matrix.h"

#include "ops/elementwise.h"

namespace turnout {
namespace {

// A is [rank, inputs] and B is [outputs, rank], for each expert if there are several. They are
// named as PEFT names a linear layer's.
Parameter lora_factor(const Parameter& matrix, Role role, Index rank, bool is_inference) {
  constexpr std::string_view kSuffix = ".weight";
  const bool is_a = role == Role::lora_a;
  const int replaced = matrix.index_of(is_a ? LogicalAxis::output : LogicalAxis::input);
  Parameter factor{static_cast<const ParameterSpec&>(matrix)};
  std::string& name = factor.name;
  name.insert(name.size() - (name.ends_with(kSuffix) ? kSuffix.size() : 0),
              is_a ? ".lora_A" : ".lora_B");
  factor.shape = matrix.shape.with(replaced, rank);
  factor.axes[replaced] = LogicalAxis::lora_rank;
  factor.role = role;
  factor.initializer = is_a ? Initializer::fan_in : Initializer::zeros;
  factor.is_f32 = matrix.is_f32 || !is_inference;
  // PEFT has the same factors whether or not a stack is transposed.
  factor.is_stored_transposed = false;
  factor.adapts = &matrix;
  return factor;
}

}  // namespace

LoraMatrix::LoraMatrix(const ModuleScope& scope, WeightId weight)
    : weight_(weight), dropout_(scope.finetune.lora_dropout) {
  Parameters& parameters = scope.parameters;
  const FinetuneSpec& finetune = scope.finetune;
  const std::vector<Parameter*> parts = parameters.weight(weight).parts;
  std::vector<Parameter> a, b;
  std::vector<Block> blocks;
  Index rank = 0;
  float scale = 0;
  for (Index row = 0; const Parameter* part : parts) {
    if (finetune.adapts(*part)) {
      const LoraSize size = finetune.size_of(*part);
      if (blocks.empty()) scale = size.scale();
      a.push_back(lora_factor(*part, Role::lora_a, size.rank, finetune.is_inference));
      b.push_back(lora_factor(*part, Role::lora_b, size.rank, finetune.is_inference));
      blocks.push_back({{row, part->shape[0]}, {rank, size.rank}, size.scale() / scale});
      rank += size.rank;
    }
    row += part->shape[0];
  }
  if (blocks.empty()) return;
  const NodeId node = parts.front()->node;
  adapter_ = {parameters.declare(node, a), {}, rank, scale, parts.size() == 1};
  for (Index first = 0, end = 0; first < std::ssize(blocks); first = end) {
    while (end < std::ssize(blocks) && blocks[end].columns.count == blocks[first].columns.count)
      ++end;
    adapter_->b.push_back({parameters.declare(node, {b.begin() + first, b.begin() + end}),
                           {blocks.begin() + first, blocks.begin() + end}});
  }
}

void LoraMatrix::for_each_block(const StoredB& b, const Tensor& stored, const Tensor& padded,
                                FunctionRef<void(const Tensor&, const Tensor&)> visit) {
  for (Index row = 0; const auto& [rows, columns, scale] : b.blocks) {
    visit(stored.slice(0, row, rows.count),
          padded.slice(0, rows.first, rows.count).slice(1, columns.first, columns.count));
    row += rows.count;
  }
}

void LoraMatrix::scale_blocks(const Pass& pass, const Tensor& padded) const {
  for (const StoredB& b : adapter_->b) {
    for (const auto& [rows, columns, scale] : b.blocks) {
      if (scale != 1) scale_in_place(pass.context, padded.slice(0, rows.first, rows.count), scale);
    }
  }
}

Tensor LoraMatrix::padded_b(const Pass& pass, DType dtype) const {
  return pass.context.workspace().allocate("lora.padded", dtype, {shape(pass)[0], adapter_->rank});
}

Projection LoraMatrix::value(const Pass& pass) const {
  const WeightView weight = pass.parameters.matrices(weight_, pass.precision);
  if (!adapter_) return {weight};
  // In training, rounding the factors for each use costs less than keeping a second copy.
  const auto rounded = [&](const Tensor& factor) {
    if (factor.dtype() == weight.dtype()) return factor;
    const Tensor out =
        pass.context.workspace().allocate("lora.rounded", weight.dtype(), factor.shape());
    copy(pass.context, factor, out);
    return out;
  };
  const Tensor b = adapter_->is_whole ? rounded(pass.parameters.value(adapter_->b.front().id))
                                      : padded_b(pass, weight.dtype());
  if (!adapter_->is_whole) {
    fill(pass.context, b, 0);
    for (const StoredB& each : adapter_->b) {
      for_each_block(
          each, pass.parameters.value(each.id), b,
          [&](const Tensor& from, const Tensor& to) { copy_part(pass.context, from, to); });
    }
    scale_blocks(pass, b);
  }
  return {weight, as_stack(rounded(pass.parameters.value(adapter_->a))), as_stack(b),
          drops_in(pass) ? static_cast<float>(adapter_->scale / (1 - dropout_)) : adapter_->scale};
}

std::optional<DropoutMask> LoraMatrix::mask(const Pass& pass, const Tensor& token_indices) const {
  if (!drops_in(pass)) return std::nullopt;
  const std::string& name = pass.parameters.weight(weight_).parts.front()->name;
  const RoutingRng& rng = pass.routing.rng;
  return DropoutMask{{rng.seed, rng.step, "dropout " + name}, dropout_, token_indices};
}

Tensor LoraMatrix::low_rank(Arena& arena, DType dtype, Index rows) const {
  if (!adapter_) return {};
  return arena.allocate("lora.rows", dtype, {rows, adapter_->rank});
}

bool LoraMatrix::is_trained(const Pass& pass) const {
  return adapter_ || pass.parameters.weight(weight_).is_trained();
}

void LoraMatrix::write_gradients(const Pass& pass,
                                 FunctionRef<void(const Projection&, Write)> compute) const {
  const GradientTarget weight = pass.parameters.gradient(weight_);
  if (weight.tensor) compute({as_stack(weight.tensor)}, weight.write);
  if (!adapter_) return;
  const GradientTarget a = pass.parameters.gradient(adapter_->a);
  if (!a.tensor) return;
  compute({{}, as_stack(a.tensor)}, a.write);
  if (adapter_->is_whole) {
    const GradientTarget b = pass.parameters.gradient(adapter_->b.front().id);
    return compute({{}, {}, as_stack(b.tensor)}, b.write);
  }

  const Arena::Scope scope(pass.context.workspace());
  const Tensor padded = padded_b(pass, DType::f32);
  compute({{}, {}, as_stack(padded)}, Write::overwrite);
  scale_blocks(pass, padded);
  for (const StoredB& each : adapter_->b) {
    const GradientTarget b = pass.parameters.gradient(each.id);
    if (!b.tensor) continue;
    const Tensor term = pass.context.workspace().allocate("lora.d_b", DType::f32, b.tensor.shape());
    for_each_block(each, term, padded, [&](const Tensor& to, const Tensor& from) {
      copy_part(pass.context, from, to);
    });
    copy(pass.context, term, b.tensor, b.write);
  }
}

}  // namespace turnout
