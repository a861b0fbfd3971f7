#include "planner/costs.h"

#include "nn/mixers/mixer_branch.h"
#include "nn/moe/nodes.h"

namespace turnout {
namespace {

// The busiest of `ranks` that split `count` things, over their mean.
double imbalance(Index count, Index ranks) {
  return static_cast<double>(round_up(count, ranks)) / static_cast<double>(count);
}

}  // namespace

NodeProfile NodeProfile::of(NodeId node, const Parameters& parameters, const ModelSpec& spec,
                            DType precision) {
  NodeProfile profile;
  for (const WeightId id : parameters.at(node)) {
    for (const Parameter* part : parameters.weight(id).parts) {
      const auto elements = static_cast<double>(part->shape.elements());
      WeightSum& sum = part->is_per_expert() ? profile.experts : profile.dense;
      if (!part->quantized)
        sum.bytes += elements * static_cast<double>(size_of(part->dtype(precision)));
      if (part->is_trained()) sum.trained += elements;
      const int last = part->shape.ndim() - 1;
      if (part->encodes != nullptr || last == 0) continue;
      if (part->role == Role::embedding && node.type->position == NodeType::Position::first_stage) {
        profile.is_lookup = true;
        continue;
      }
      const Index uses = part->is_per_expert() ? spec.moe.top_k : 1;
      profile.widths += static_cast<double>(uses * (part->shape[last] + part->shape[last - 1]));
      if (!part->is_per_expert()) profile.multiplied += elements;
    }
  }
  return profile;
}

std::optional<Index> fewest_heads(const ModelSpec& spec) {
  std::optional<Index> fewest;
  for (const LayerSpec& layer : spec.layers) {
    if (!layer.mixer) continue;
    std::visit(
        [&](const auto& mixer) {
          if constexpr (requires { mixer.heads; })
            fewest = std::min(fewest.value_or(mixer.heads), mixer.heads);
        },
        *layer.mixer);
  }
  return fewest;
}

CostModel::CostModel(const Model& model, const ModelSpec& spec, DType precision, Speeds speeds)
    : model_(model),
      spec_(spec),
      element_bytes_(static_cast<double>(size_of(precision))),
      speeds_(std::move(speeds)),
      heads_(fewest_heads(spec)) {}

double CostModel::compute_seconds(const Action& action, const NodeProfile& node,
                                  const RankShare& share) const {
  if (!action.belongs_to_pass()) return 0;
  const bool has_experts = node.experts.bytes > 0;
  const Processor& processor =
      has_experts && share.experts_on_host ? speeds_.host : speeds_.processor;
  const auto tokens = static_cast<double>(share.tokens);
  const double saved = share.remat.layers ? 0 : std::min(share.remat.save_factor, 1.0);
  double flops = tokens * model_.flops(action, share.positions, saved);

  double held = 0, load = 1;  // Its share of the experts, and its routes over the mean.
  if (has_experts) {
    held = static_cast<double>(share.experts) / static_cast<double>(spec_.moe.experts);
    load = held * static_cast<double>(share.expert_ranks);
    const double rows = tokens * static_cast<double>(share.expert_ranks * spec_.moe.top_k) /
                        static_cast<double>(spec_.moe.experts);
    flops *= load * (1 + processor.idle_rows / rows);
  }
  // What a mixer computes beyond its projections is attention, or a scan.
  const double attention =
      action.node.is(kMixerNode) ? std::max(flops - 2 * tokens * node.multiplied, 0.0) : 0;
  const double arithmetic =
      (flops - attention) / processor.gemm_flops +
      attention * (heads_ ? imbalance(*heads_, share.context) : 1) / processor.attention_flops;

  // Each GEMM's operands are written and read once more, by norms, activations and permutations.
  // The residual stream is read and written in f32, and so is a gradient that is accumulated.
  constexpr double kOperandPasses = 2, kReadAndWrite = 2 * size_of(DType::f32);
  const bool is_weight_gradient = action.phase == Phase::backward_weights;
  const bool fuses_passes = !action.node.type->defers_weight_gradient && flops > 0;  // LM heads.
  double bytes =
      is_weight_gradient ? 0 : kReadAndWrite * tokens * static_cast<double>(spec_.hidden);
  if (flops > 0) {
    bytes += (fuses_passes ? 3 : 1) * kOperandPasses * element_bytes_ * tokens * load * node.widths;
    if (!is_weight_gradient) bytes += node.dense.bytes + held * node.experts.bytes;
  }
  if ((is_weight_gradient || fuses_passes) && !node.is_lookup)
    bytes += kReadAndWrite * (node.dense.trained + held * node.experts.trained);
  // Each rank of a context-parallel group routes the whole micro-batch.
  if (action.node.is(kRouteNode) && flops > 0 && !is_weight_gradient) {
    constexpr double kBytesForScore = 32;
    bytes += kBytesForScore * tokens * static_cast<double>(share.context * spec_.moe.experts);
  }
  const double memory = bytes / processor.memory_bytes;
  return std::max(arithmetic, memory) + processor.exposed * std::min(arithmetic, memory) +
         processor.action_seconds;
}

double CostModel::update_seconds(double elements, bool on_host) const {
  // The gradient is read twice. The master and both moments are read and written.
  constexpr double kBytes = 2 * 4 + 3 * 8;
  return elements * (kBytes + element_bytes_) /
         (on_host ? speeds_.host : speeds_.processor).memory_bytes;
}

Peers CostModel::peers_along(const Mesh& mesh, std::span<const Axis> axes) const {
  Index members = 1, on_node = 1, stride = 1;
  for (const Axis axis : {Axis::expert, Axis::fsdp, Axis::data}) {
    if (std::ranges::count(axes, axis) > 0) {
      members *= mesh.size(axis);
      on_node *= std::clamp<Index>(speeds_.ranks_per_node / stride, 1, mesh.size(axis));
    }
    stride *= mesh.size(axis);
  }
  return {on_node - 1, members - on_node};
}

Peers CostModel::neighbours(Index ranks) const {
  const Index on_node = std::min(ranks, speeds_.ranks_per_node);
  return {on_node - 1, ranks - on_node};
}

Peers CostModel::next_stage(const Mesh& mesh) const {
  return mesh.ranks() <= speeds_.ranks_per_node ? Peers{.near = 1} : Peers{.far = 1};
}

TransferCost CostModel::transfer(double bytes, const Peers& peers) const {
  TransferCost cost;
  const auto seconds_on = [&](const Link& link, Index count) {
    if (count == 0 || bytes == 0) return 0.0;
    const double part = bytes * static_cast<double>(count) / static_cast<double>(peers.count());
    cost.processor += part * link.copies / speeds_.processor.memory_bytes;
    return link.latency + link.message_seconds * static_cast<double>(count) + part / link.bytes;
  };
  cost.near = seconds_on(speeds_.within_node, peers.near);
  cost.far = seconds_on(speeds_.between_nodes, peers.far);
  return cost;
}

// Each term that arrives is read, and its sum is read and written.
TransferCost CostModel::reduction(double bytes, const Peers& peers) const {
  TransferCost cost = transfer(bytes, peers);
  cost.processor += 3 * bytes / speeds_.processor.memory_bytes;
  return cost;
}

}  // namespace turnout
