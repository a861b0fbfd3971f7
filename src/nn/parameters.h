#pragma once

#include <deque>
#include <map>

#include "nn/finetune.h"
#include "ops/context.h"
#include "ops/weight_view.h"
#include "schedule/layout.h"
#include "schedule/model_graph.h"

namespace turnout {

/// A stack as it is, or a matrix as a stack of one.
inline Tensor as_stack(const Tensor& matrices) {
  return matrices.ndim() == 2 ? matrices.reshaped({1, matrices.size(0), matrices.size(1)})
                              : matrices;
}

/// Where a weight's gradient goes. The first write overwrites, so nothing is cleared.
struct GradientTarget {
  Tensor tensor;
  Write write;
};

/// What a WeightId stands for: parameters that lie end to end.
struct Weight {
  std::vector<Parameter*> parts;
  Shape shape{};  // The shape that this rank computes with.
  /// If FSDP gathers it, `value` and `gradient` are valid for one action at a time.
  bool is_gathered = false;
  Tensor value{}, gradient{};
  bool gradient_written = false;

  /// The phase that writes its gradient.
  Phase gradient_phase() const;
  /// Whether any part is trained. The gradient is then computed for all of them.
  bool is_trained() const;
  bool is_quantized() const { return parts.front()->quantized.has_value(); }
};

/// Modules declare their parameters here. Then they are placed on the mesh, and given memory.
class Parameters {
 public:
  Parameters() = default;
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;

  /// Several parts are fused by rows, so that matrices with the same input need only one GEMM.
  WeightId declare(NodeId node, std::vector<Parameter> parts);
  WeightId declare_tied_use(NodeId node, WeightId first);
  /// Lets a later node of the same chunk add to the same gradient.
  void use_again(NodeId node, WeightId id);
  void add_alias(WeightId id, const Alias& alias);

  /// Call these in order, after the last declaration.
  void freeze(const FinetuneSpec& finetune);
  /// Experts from `mtp_layer` on are not quantised while loading, since no file may have them.
  void quantize(const QuantizationSpec& quantization, Index mtp_layer);
  void place(const Layout& layout, Index rank);
  /// Serves those that are on the host beside a GPU, or all the others. The arena is in the back
  /// end's memory.
  void allocate(Backend& backend, Arena& arena, DType precision, bool for_training,
                bool on_host = false);

  Index rank() const { return rank_; }
  /// All the model's parameters, also those of other pipeline stages, and each tied one once.
  const std::deque<Parameter>& all() const { return parameters_; }
  const std::deque<Parameter>& tied_uses() const { return tied_uses_; }
  const std::deque<Parameter>& codes_and_scales() const { return codes_and_scales_; }
  /// These count elements: of the whole model without adapters, of what is trained, and of what
  /// this rank stores.
  Index count() const;
  Index trained_count() const;
  Index stored_count() const;
  /// Returns 0 unless the layer is expert-parallel.
  Index experts_per_rank(Index layer) const;
  /// Marks the nodes that the placement makes sharded, replicated or expert-parallel.
  void describe(ModelGraph& graph) const;

  std::vector<Weight>& weights() { return weights_; }
  const Weight& weight(WeightId id) const { return weights_[static_cast<Index>(id)]; }
  Weight& weight(WeightId id) { return weights_[static_cast<Index>(id)]; }
  const std::vector<WeightId>& at(NodeId node) const;

  const Tensor& value(WeightId id) const { return weight(id).value; }
  /// A matrix or a stack, quantised or not, as [experts or 1, out, in].
  WeightView matrices(WeightId id, DType precision) const;
  GradientTarget gradient(WeightId id);

  /// Keeps alive the mapping that some parameter's codes are in.
  void keep(std::shared_ptr<const void> mapping) { mappings_.push_back(std::move(mapping)); }
  bool has_mappings() const { return !mappings_.empty(); }

 private:
  WeightId add(NodeId node, std::vector<Parameter*> parts);
  void declare_codes_and_scales(Parameter& matrix, const QuantLayout& layout);
  void allocate_addresses(Arena& arena, Parameter& matrix) const;
  void choose_shardings(const Layout& layout);
  void find_expert_parallel_layers(const Mesh& mesh);
  void allocate(Arena& arena, Weight& weight, DType precision, bool for_training) const;

  Index rank_ = 0;
  std::deque<Parameter> parameters_, tied_uses_, codes_and_scales_;
  std::vector<Weight> weights_;
  std::map<NodeId, std::vector<WeightId>> by_node_;
  std::map<Index, Index> experts_per_rank_;  // By layer.
  std::vector<std::shared_ptr<const void>> mappings_;
};

}  // namespace turnout
