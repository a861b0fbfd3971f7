#pragma once

#include <string>
#include <vector>

#include "ops/backend.h"
#include "parallel/placement.h"
#include "schedule/action.h"

namespace turnout {

enum class ParameterKind : std::uint8_t {
  matrix,          // Random at first; multiplied in the run's precision.
  router,          // Random at first; always f32.
  gain,            // Ones at first; always f32.
  bias,            // Zeros at first; always f32.
  balancing_bias,  // Likewise, also on disk. It has no gradient.
  token_rows,      // Those of the matrix that it adapts, at first; always f32.
};

/// Another name under which a file may repeat a tensor.
struct Alias {
  std::string name;
  bool is_exported;
};

/// One of the model's tensors, with transformers' name and layout, and this rank's part of it.
struct Parameter {
  std::string name;
  Shape shape;
  ParameterKind kind = ParameterKind::matrix;
  NodeId site{};
  std::vector<Alias> aliases{};
  /// Set in a second use: the same values with a gradient of their own, so that the uses can run in
  /// any order and on different stages.
  Parameter* original = nullptr;
  /// Set in an adapter's two factors and in token rows: the matrix that they adapt. They are kept
  /// only in f32.
  const Parameter* adapts = nullptr;
  bool is_frozen = false;

  Sharding sharding{};
  Placement placement{};
  const Parameter* value_source =
      nullptr;  // An earlier use on the same stage, whose values it shares.

  Backend* backend = nullptr;  // Whose memory holds the tensors below.
  // The stored part. `value` has the type that is multiplied; `gradient` is f32, or absent.
  Tensor value{}, gradient{};
  Range owned{};
  /// The owned part, flat. It is f32 if it is being trained, and else a view of `value`.
  Tensor master{};

  /// The name without its last part.
  std::string module_name() const { return name.substr(0, name.rfind('.')); }
  bool is_trained() const { return !is_frozen && kind != ParameterKind::balancing_bias; }
  /// Whether memory holds it only in bf16.
  bool is_rounded() const { return is_frozen && value.dtype() == DType::bf16; }
  /// Whether it is the factor that the input meets.
  bool is_lora_a() const { return adapts != nullptr && name.find(".lora_A") != std::string::npos; }
  DType dtype(DType precision) const {
    return kind == ParameterKind::matrix && adapts == nullptr ? precision : DType::f32;
  }
  Tensor owned_part(const Tensor& stored) const {
    return stored.flattened().slice(0, owned.first, owned.count);
  }
  /// A contiguous view of one of its tensors, as the host can read it: itself, or a copy in `room`.
  Tensor on_host(const Tensor& view, std::vector<std::byte>& room) const {
    if (view.device() == Device::cpu) return view;
    room.resize(view.bytes());
    const Tensor copy(room.data(), view.dtype(), view.shape());
    backend->download(view, copy);
    return copy;
  }
};

}  // namespace turnout
