#include "model/parameters.h"

#include <utility>

#include "core/error.h"
#include "kernels/elementwise.h"

namespace turnout {

WeightId Parameters::add(const Weight& weight) {
  weights_.push_back(weight);
  return static_cast<WeightId>(weights_.size() - 1);
}

WeightId Parameters::declare(std::string name, const Shape& shape, ParameterKind kind) {
  parameters_.push_back({std::move(name), shape, kind});
  return add({shape, std::ssize(parameters_) - 1, 1});
}

WeightId Parameters::declare_stacked(
    const std::vector<std::pair<std::string, Index>>& names_and_rows, Index columns) {
  const Index first = std::ssize(parameters_);
  Index all_rows = 0;
  for (const auto& [name, rows] : names_and_rows) {
    parameters_.push_back({name, {rows, columns}});
    all_rows += rows;
  }
  return add({{all_rows, columns}, first, std::ssize(names_and_rows)});
}

WeightId Parameters::declare_second_use(WeightId first) {
  Weight weight = weights_[static_cast<Index>(first)];
  weight.first_use = static_cast<Index>(first);
  return add(weight);
}

void Parameters::allocate(Arena& arena, DType precision, bool for_training) {
  for (Weight& weight : weights_) {
    const Parameter& first = parameters_[weight.first_parameter];
    const bool is_trained = for_training && first.kind != ParameterKind::balancing_bias;
    if (is_trained) weight.gradient = arena.allocate(first.name, DType::f32, weight.shape);
    if (weight.first_use >= 0) {
      weight.value = weights_[weight.first_use].value;
      continue;
    }
    const DType dtype = first.kind == ParameterKind::matrix ? precision : DType::f32;
    weight.value = arena.allocate(first.name, dtype, weight.shape);
    const bool has_copy = for_training && dtype != DType::f32;
    const Tensor master =
        has_copy ? arena.allocate(first.name, DType::f32, weight.shape) : weight.value;

    for (Index i = 0, row = 0; i < weight.parameter_count; ++i) {
      Parameter& parameter = parameters_[weight.first_parameter + i];
      const Index rows = parameter.shape[0];
      parameter.master = master.slice(0, row, rows);
      if (has_copy) parameter.rounded = weight.value.slice(0, row, rows);
      if (is_trained) parameter.gradient = weight.gradient.slice(0, row, rows);
      row += rows;
    }
  }
}

void Parameters::initialize(Context& context, std::uint64_t seed, float deviation) const {
  for (const Parameter& parameter : parameters_) {
    if (parameter.kind == ParameterKind::matrix || parameter.kind == ParameterKind::router) {
      fill_normal(context, parameter.master, RandomStream(seed, 0, parameter.name), deviation);
    } else {
      fill(context, parameter.master, parameter.kind == ParameterKind::gain ? 1 : 0);
    }
  }
}

void Parameters::round_masters(Context& context) const {
  for (const Parameter& parameter : parameters_) {
    if (parameter.rounded) copy(context, parameter.master, parameter.rounded);
  }
}

Index Parameters::count() const {
  Index total = 0;
  for (const Parameter& parameter : parameters_) total += parameter.shape.elements();
  return total;
}

GradientTarget Parameters::gradient(WeightId id) {
  Weight& weight = weights_[static_cast<Index>(id)];
  const bool written = std::exchange(weight.gradient_written, true);
  return {weight.gradient, written ? Write::accumulate : Write::overwrite};
}

void Parameters::finish_gradients(Context& context) {
  for (Weight& weight : weights_) {
    expect(std::exchange(weight.gradient_written, false) || !weight.gradient);
    if (weight.first_use < 0) continue;
    copy(context, weight.gradient, weights_[weight.first_use].gradient, Write::accumulate);
  }
}

}  // namespace turnout
