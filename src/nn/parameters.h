#pragma once

#include <deque>
#include <map>

#include "nn/finetune.h"
#include "ops/context.h"
#include "schedule/layout.h"
#include "schedule/model_graph.h"

namespace turnout {

/// A layer's claim on one or more parameters. Layers hold only this, and borrow the tensors afresh
/// for each action.
enum class WeightId : std::uint32_t {};

/// Where a weight's gradient goes. The first write overwrites, so nothing is cleared.
struct GradientTarget {
  Tensor tensor;
  Write write;
};

/// What a WeightId stands for: parameters that lie end to end.
struct Weight {
  std::vector<Parameter*> parts;
  Shape shape{};  // Of the part that this rank computes with.
  /// If so, `value` and `gradient` are lent for an action at a time. Else they are the stored ones.
  bool is_gathered = false;
  Tensor value{}, gradient{};
  bool gradient_written = false;

  /// The phase that writes its gradient.
  Phase gradient_phase() const;
  /// If any part is. The gradient is then computed for all of them.
  bool is_trained() const;
};

/// Layers declare their parameters here. Then they are placed on the mesh, and given memory.
class Parameters {
 public:
  Parameters() = default;
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;

  WeightId declare(NodeId site, std::string name, const Shape& shape,
                   ParameterKind kind = ParameterKind::matrix);
  /// Matrices that read the same input lie end to end, so that one product serves them all.
  WeightId declare_stacked(NodeId site, std::vector<Parameter> parts);
  WeightId declare_tied_use(NodeId site, WeightId first);
  /// Lets a later site of the same chunk add to the same gradient.
  void use_again(NodeId site, WeightId id);
  void add_alias(WeightId id, const Alias& alias);

  /// After the last declaration.
  void freeze(const FinetuneSpec& finetune);
  void place(const Layout& layout, Index rank);
  /// The arena is in the back end's memory.
  void allocate(Backend& backend, Arena& arena, DType precision, bool for_training);

  Index rank() const { return rank_; }
  /// On every rank, all of the model's, without second uses.
  const std::deque<Parameter>& all() const { return parameters_; }
  const std::deque<Parameter>& tied_uses() const { return tied_uses_; }
  /// Elements: of the whole model without adapters, that are trained, and that this rank stores.
  Index count() const;
  Index trained_count() const;
  Index stored_count() const;
  /// 0 unless the layer's tokens travel to their experts.
  Index experts_per_rank(Index layer) const;
  /// Fills in what follows from the placement.
  void describe(ModelGraph& graph) const;

  std::vector<Weight>& weights() { return weights_; }
  const Weight& weight(WeightId id) const { return weights_[static_cast<Index>(id)]; }
  Weight& weight(WeightId id) { return weights_[static_cast<Index>(id)]; }
  const std::vector<WeightId>& at(NodeId site) const;

  const Tensor& value(WeightId id) const { return weight(id).value; }
  GradientTarget gradient(WeightId id);

 private:
  WeightId add(NodeId site, std::vector<Parameter*> parts);
  void choose_shardings(const Layout& layout);
  void find_travelling_layers(const Mesh& mesh);
  void allocate(Arena& arena, Weight& weight, DType precision, bool for_training) const;

  Index rank_ = 0;
  std::deque<Parameter> parameters_, tied_uses_;
  std::vector<Weight> weights_;
  std::map<NodeId, std::vector<WeightId>> by_site_;
  std::map<Index, Index> experts_per_rank_;  // By layer.
};

}  // namespace turnout
