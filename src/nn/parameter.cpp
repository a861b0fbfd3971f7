#include "nn/parameter.h"
#include <algorithm>
#include "core/error.h"

namespace turnout {

ParameterSpec ParameterSpec::matrix(std::string name, Index outputs, Index inputs, Role role) {
  return {.name = std::move(name),
          .shape = {outputs, inputs},
          .role = role,
          .axes = {LogicalAxis::output, LogicalAxis::input},
          .initializer = Initializer::normal,
          .decays = true,
          .is_f32 = false,
          .has_deferred_gradient = true};
}

ParameterSpec ParameterSpec::expert_stack(std::string name, Index experts, Index outputs,
                                          Index inputs, Role role) {
  ParameterSpec stack = matrix(std::move(name), outputs, inputs, role);
  stack.shape = {experts, outputs, inputs};
  stack.axes.insert(stack.axes.begin(), LogicalAxis::expert);
  return stack;
}

ParameterSpec ParameterSpec::vector(std::string name, Index size, Role role,
                                    Initializer initializer) {
  return {.name = std::move(name),
          .shape = {size},
          .role = role,
          .axes = {LogicalAxis::channel},
          .initializer = initializer,
          .decays = false,
          .is_f32 = true,
          .has_deferred_gradient = false};
}

ParameterSpec ParameterSpec::expert_bias(std::string name, Index experts, Index outputs) {
  ParameterSpec bias = vector(std::move(name), outputs, Role::bias, Initializer::zeros);
  bias.shape = {experts, outputs};
  bias.axes = {LogicalAxis::expert, LogicalAxis::output};
  bias.has_deferred_gradient = true;
  return bias;
}

ParameterSpec ParameterSpec::depthwise_kernel(std::string name, Index channels, Index taps) {
  ParameterSpec kernel = vector(std::move(name), channels, Role::convolution, Initializer::fan_in);
  kernel.shape = {channels, 1, taps};
  kernel.axes = {LogicalAxis::channel, LogicalAxis::channel, LogicalAxis::input};
  kernel.decays = true;
  return kernel;
}

bool ParameterSpec::has_axis(LogicalAxis axis) const { return std::ranges::count(axes, axis) > 0; }

int ParameterSpec::index_of(LogicalAxis axis) const {
  expect(has_axis(axis));
  return static_cast<int>(std::ranges::find(axes, axis) - axes.begin());
}

Tensor Parameter::on_host(const Tensor& view, std::vector<std::byte>& room) const {
  if (view.device() == Device::cpu) return view;
  room.resize(view.bytes());
  const Tensor copy(room.data(), view.dtype(), view.shape());
  backend->download(view, copy);
  return copy;
}

}  // namespace turnout
