#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"

namespace turnout::testing {

Array::Array(const Tensor& tensor) : Array(tensor.shape()) {
  for (Index i = 0; i < tensor.elements(); ++i) {
    Index at = 0;
    Index rest = i;
    for (int axis = tensor.ndim() - 1; axis >= 0; --axis) {
      at += rest % tensor.size(axis) * tensor.stride(axis);
      rest /= tensor.size(axis);
    }
    values_[i] = tensor.dtype() == DType::f32    ? tensor.data<float>()[at]
                 : tensor.dtype() == DType::bf16 ? tensor.data<Bf16>()[at].widen()
                                                 : static_cast<double>(tensor.data<Index>()[at]);
  }
}

double rounding_of(DType dtype) { return dtype == DType::bf16 ? 0x1p-8 : 0x1p-24; }

::testing::AssertionResult close(const Array& got, const Array& want, double tolerance) {
  if (got.values().size() != want.values().size()) {
    return ::testing::AssertionFailure() << got.shape().to_string() << want.shape().to_string();
  }
  double largest = 0;
  for (const double value : want.values()) largest = std::max(largest, std::abs(value));
  for (std::size_t i = 0; i < want.values().size(); ++i) {
    if (std::abs(got.values()[i] - want.values()[i]) <= tolerance * largest) continue;
    return ::testing::AssertionFailure()
           << "element " << i << " of " << want.shape().to_string() << " is " << got.values()[i]
           << ", not " << want.values()[i] << " within " << tolerance * largest;
  }
  return ::testing::AssertionSuccess();
}

Array numeric_gradient(Array& values, const std::function<double()>& function) {
  constexpr double kStep = 1e-6;
  Array gradient(values.shape());
  for (Index i = 0; i < values.shape().elements(); ++i) {
    const double middle = values(i);
    values(i) = middle + kStep;
    const double above = function();
    values(i) = middle - kStep;
    gradient(i) = (above - function()) / (2 * kStep);
    values(i) = middle;
  }
  return gradient;
}

::testing::AssertionResult is_gradient(const Array& gradient, Array& values,
                                       const std::function<double()>& function, double tolerance) {
  constexpr double kStep = 1e-6;
  const Array before = values;
  Array direction(values.shape());
  const Index count = values.shape().elements();
  for (Index i = 0; i < count; ++i) direction(i) = 2 * CounterRng(1, 0, "direction").uniform(i) - 1;
  const auto at = [&](double step) {
    for (Index i = 0; i < count; ++i) values(i) = before.values()[i] + step * direction(i);
    return function();
  };
  const double want = (at(kStep) - at(-kStep)) / (2 * kStep),
               got = inner_product(gradient, direction);
  values = before;
  const double allowed = tolerance * std::sqrt(inner_product(gradient, gradient));
  if (std::abs(got - want) <= allowed) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "the slope is " << got << ", not " << want << " within " << allowed;
}

double inner_product(const Array& first, const Array& second) {
  return std::inner_product(first.values().begin(), first.values().end(), second.values().begin(),
                            0.0);
}

::testing::AssertionResult refuses(const std::function<void()>& action, std::string_view words) {
  try {
    action();
  } catch (const InputError& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure() << "'" << error.what() << "' lacks '" << words << "'";
  }
  return ::testing::AssertionFailure() << "it was accepted";
}

}  // namespace turnout::testing
