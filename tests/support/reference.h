#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>
#include <vector>

#include "core/tensor.h"

// Plain fp64 values to compare the kernels with.

namespace turnout::testing {

/// A row-major array of up to three axes.
class Array {
 public:
  explicit Array(const Shape& shape) : shape_(shape), values_(shape.elements()) {}
  Array(const Tensor& tensor);

  const Shape& shape() const { return shape_; }
  Index size(int axis) const { return shape_[axis]; }
  double& operator()(Index i) { return values_[i]; }
  double& operator()(Index i, Index j) { return values_[i * shape_[1] + j]; }
  double& operator()(Index i, Index j, Index k) {
    return values_[(i * shape_[1] + j) * shape_[2] + k];
  }
  const std::vector<double>& values() const { return values_; }

 private:
  Shape shape_;
  std::vector<double> values_;
};

/// What one rounding to the type can cost, relative to the value.
double rounding_of(DType dtype);

/// Whether every element is within `tolerance` times the largest wanted magnitude. NaN never is.
::testing::AssertionResult close(const Array& got, const Array& want, double tolerance);

/// The gradient of `function` by central differences. `values` is left as it was.
Array numeric_gradient(Array& values, const std::function<double()>& function);

/// Whether `gradient` gives the slope of `function` along a fixed, rough direction in `values`, to
/// within `tolerance` times its own norm. That takes two calls, however many values there are.
::testing::AssertionResult is_gradient(const Array& gradient, Array& values,
                                       const std::function<double()>& function, double tolerance);

/// Σ first · second.
double inner_product(const Array& first, const Array& second);

/// The message of the InputError that `action` throws, if it contains `words`.
::testing::AssertionResult refuses(const std::function<void()>& action, std::string_view words);

}  // namespace turnout::testing
