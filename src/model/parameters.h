#pragma once

#include <string>
#include <vector>

#include "kernels/context.h"

namespace turnout {

enum class ParameterKind : std::uint8_t {
  matrix,          // Random at first; multiplied in the run's precision.
  router,          // Random at first; always f32.
  gain,            // Ones at first; always f32.
  bias,            // Zeros at first; always f32.
  balancing_bias,  // Likewise, also on disk. It has no gradient.
};

/// One of the model's tensors, with transformers' name and layout.
struct Parameter {
  std::string name;
  Shape shape;
  ParameterKind kind = ParameterKind::matrix;
  Tensor master{};    // f32 when training, and else the one copy, in the type that is multiplied.
  Tensor rounded{};   // The bf16 copy of an f32 master, if there is one.
  Tensor gradient{};  // Absent when not training.
};

/// A layer's claim on one or more parameters. Layers hold only this, and borrow the tensors afresh
/// for each action.
enum class WeightId : std::uint32_t {};

/// Where a weight's gradient goes. The first write of a step overwrites, so nothing is cleared.
struct GradientTarget {
  Tensor tensor;
  Write write;
};

/// Layers declare their parameters here; memory is given to them afterwards.
class Parameters {
 public:
  WeightId declare(std::string name, const Shape& shape,
                   ParameterKind kind = ParameterKind::matrix);
  /// Matrices that read the same input lie end to end, so that one product serves them all.
  WeightId declare_stacked(const std::vector<std::pair<std::string, Index>>& names_and_rows,
                           Index columns);
  /// The same values with a gradient of its own, so that the uses can run in any order.
  WeightId declare_second_use(WeightId first);

  void allocate(Arena& arena, DType precision, bool for_training);
  void initialize(Context& context, std::uint64_t seed, float deviation) const;
  /// Call after changing the masters.
  void round_masters(Context& context) const;

  const std::vector<Parameter>& all() const { return parameters_; }
  Index count() const;

  const Tensor& value(WeightId id) const { return weights_[static_cast<Index>(id)].value; }
  GradientTarget gradient(WeightId id);
  /// Ends a step's accumulation: adds second uses to their first.
  void finish_gradients(Context& context);

 private:
  struct Weight {
    Shape shape;
    Index first_parameter, parameter_count;
    Index first_use = -1;
    Tensor value{}, gradient{};
    bool gradient_written = false;
  };

  WeightId add(const Weight& weight);

  std::vector<Parameter> parameters_;
  std::vector<Weight> weights_;
};

}  // namespace turnout
