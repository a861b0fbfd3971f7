#pragma once

#include <string>
#include <vector>
#include "nn/quantization.h"
#include "ops/backend.h"
#include "parallel/placement.h"
#include "schedule/node.h"

namespace turnout {

/// What a parameter is for. File formats and the patterns of `freeze` and `lora.targets` go by it.
enum class Role : std::uint8_t {
  embedding,
  lm_head,
  projection,
  expert_gate_up,  // [experts, 2 · width, hidden]: gate and up, ordered as its Activation says.
  expert_up,       // [experts, width, hidden], in experts with no gate.
  expert_down,     // [experts, hidden, width]
  router,
  shared_expert_gate,
  shared_expert_gate_bias,
  balancing_bias,  // DeepSeek's e_score_correction_bias. It has no gradient, and is f32 on disk.
  constant,        // A buffer that nothing changes, such as Gemma's layer_scalar.
  norm_gain,
  scale,  // Any other learned vector: sinks, decay rates, skips.
  bias,
  convolution,
  lora_a,
  lora_b,
  codes,  // These two hold a quantised matrix.
  block_scales,
  token_rows,  // The rows of a frozen embedding or LM head that an adapter trains.
};

constexpr bool is_expert_matrix(Role role) {
  return role == Role::expert_gate_up || role == Role::expert_up || role == Role::expert_down;
}

/// A parameter's values where no file has them.
enum class Initializer : std::uint8_t {
  normal,  // Its standard deviation is the model's initializer_range.
  fan_in,  // Normal, with the variance of PEFT's Kaiming-uniform A: 1 / (3 · inputs).
  zeros,
  ones,
  log_decay_rate,  // The logarithm of a uniform draw from 1 to 16, as in Mamba-2.
  step_bias,       // Its softplus is log-uniform from 0.001 to 0.1.
  adapted_rows,    // Copied from the matrix that it adapts.
};

/// All that a module declares about a parameter. Nothing is inferred from its name or its shape.
struct ParameterSpec {
  std::string name;  // As in transformers, whose layout it has too.
  Shape shape;
  Role role;
  std::vector<LogicalAxis> axes;  // One for each dimension. An `expert` axis comes first.
  Initializer initializer;
  bool decays;
  bool is_f32;  // If not, it is multiplied in the run's precision, and trained as an f32 master.
  /// Its gradient is written by `backward_weights`, if the node has that.
  bool has_deferred_gradient;
  bool takes_adapter = true;
  /// transformers has each expert's matrix as [inputs, outputs].
  bool is_stored_transposed = false;
  std::optional<DType> code_type{};  // The type of a quantised matrix's codes or scales.

  /// [outputs, inputs], as PyTorch's nn.Linear.
  static ParameterSpec matrix(std::string name, Index outputs, Index inputs,
                              Role role = Role::projection);
  /// [experts, outputs, inputs]
  static ParameterSpec expert_stack(std::string name, Index experts, Index outputs, Index inputs,
                                    Role role);
  /// [size], in f32 and with no weight decay.
  static ParameterSpec vector(std::string name, Index size, Role role, Initializer initializer);

  /// [experts, outputs], in f32 and with no weight decay.
  static ParameterSpec expert_bias(std::string name, Index experts, Index outputs);
  /// [channels, 1, taps], as PyTorch's Conv1d with a group for each channel, in f32.
  static ParameterSpec depthwise_kernel(std::string name, Index channels, Index taps);

  bool has_axis(LogicalAxis axis) const;
  int index_of(LogicalAxis axis) const;
  Index size_of(LogicalAxis axis) const { return shape[index_of(axis)]; }
  /// The name without its last part.
  std::string module_name() const { return name.substr(0, name.rfind('.')); }
  DType dtype(DType precision) const { return code_type.value_or(is_f32 ? DType::f32 : precision); }
};

/// Another name under which a file may repeat a tensor.
struct Alias {
  std::string name;
  bool is_exported;
};

/// A module's handle on one or more parameters. Modules hold only this, and borrow the tensors
/// afresh for each action, because FSDP moves them.
enum class WeightId : std::uint32_t {};

/// One part of a quantised parameter. Its codes and its scales are frozen weights of their own. So
/// FSDP shards each as it would any other, and has gathered whole blocks before they are used.
struct QuantizedPart {
  WeightId codes, scales;
  Tensor addresses{};  // As in QuantizedRows. Present if the codes can be mapped from a file.
};

/// A declared parameter, with its place on the mesh and this rank's part of it.
struct Parameter : ParameterSpec {
  NodeId node{};
  std::vector<Alias> aliases{};
  /// Set in a further use of a tied weight. Each use has a gradient of its own, so that the uses
  /// can run in any order and on different pipeline stages.
  Parameter* tied_to = nullptr;
  /// Set in LoRA's factors and in token rows: the matrix that they adapt.
  const Parameter* adapts = nullptr;
  bool is_frozen = false;
  /// If set, it has no tensors of its own, and `quantized_parts` hold its values.
  std::optional<QuantLayout> quantized{};
  std::vector<QuantizedPart> quantized_parts{};
  const Parameter* encodes = nullptr;  // Set in codes and scales: the parameter that they hold.

  Sharding sharding{};
  Placement placement{};
  bool is_on_host = false;  // It is kept there though the run is on a GPU.
  /// An earlier use of the same tied weight on the same stage, whose memory this shares.
  const Parameter* value_source = nullptr;

  Backend* backend = nullptr;  // Its memory holds the tensors below.
  /// The stored part. `value` has the type that is multiplied; `gradient` is f32, or absent.
  Tensor value{}, gradient{};
  Range owned{};
  /// The owned part, flat. It is f32 if it is being trained, and else a view of `value`.
  Tensor master{};

  bool is_trained() const {
    return !is_frozen && role != Role::balancing_bias && role != Role::constant;
  }
  /// Whether memory holds it only in bf16 or fewer bits, so that its file may be more exact.
  bool is_rounded() const { return quantized || (is_frozen && value.dtype() == DType::bf16); }
  /// Whether it belongs to the routed experts: their matrices, biases or adapters.
  bool is_per_expert() const { return has_axis(LogicalAxis::expert); }
  Tensor owned_part(const Tensor& stored) const {
    return stored.flattened().slice(0, owned.first, owned.count);
  }
  /// A contiguous view of one of its tensors, as the host can read it: itself, or a copy in `room`.
  Tensor on_host(const Tensor& view, std::vector<std::byte>& room) const;
};

}  // namespace turnout
