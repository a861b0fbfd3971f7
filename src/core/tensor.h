#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>

#include "core/dtype.h"

namespace turnout {

/// Where a tensor's elements live. Pinned host memory counts as `cpu`.
enum class Device : std::uint8_t { cpu, cuda };

class Shape {
 public:
  static constexpr int kMaxDims = 3;

  Shape() = default;
  Shape(std::initializer_list<Index> sizes);

  int ndim() const { return ndim_; }
  Index operator[](int axis) const { return sizes_[axis]; }
  Index elements() const;
  /// This shape with another size on one axis.
  Shape with(int axis, Index size) const;
  const Index* begin() const { return sizes_.data(); }
  const Index* end() const { return sizes_.data() + ndim_; }
  std::string to_string() const;
  bool operator==(const Shape&) const = default;

 private:
  friend class Tensor;
  std::array<Index, kMaxDims> sizes_{};
  int ndim_ = 0;
};

/// A strided view that owns nothing. As with a pointer, a const view can still be written through.
/// The default view is "absent", which is how optional arguments are left out.
class Tensor {
 public:
  Tensor() = default;
  /// A row-major view of `data`.
  Tensor(void* data, DType dtype, const Shape& shape, Device device = Device::cpu);

  /// A view with the given strides, one for each axis.
  static Tensor strided(void* data, DType dtype, std::span<const Index> sizes,
                        std::span<const Index> strides, Device device = Device::cpu);

  explicit operator bool() const { return shape_.ndim() > 0; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Shape& shape() const { return shape_; }
  int ndim() const { return shape_.ndim(); }
  Index size(int axis) const { return shape_[axis]; }
  /// Strides count elements, not bytes.
  Index stride(int axis) const { return strides_[axis]; }
  Index elements() const { return shape_.elements(); }
  Index bytes() const { return elements() * size_of(dtype_); }
  bool is_contiguous() const;

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_);
  }
  /// The first element of `(*this)[index]`.
  template <class T = std::byte>
  T* row(Index index) const {
    return reinterpret_cast<T*>(data() + index * strides_[0] * size_of(dtype_));
  }

  /// The slice at `index` of the first axis, with that axis dropped.
  Tensor operator[](Index index) const;
  Tensor slice(int axis, Index first, Index count) const;
  /// Swaps the last two axes.
  Tensor transposed() const;
  /// The same contiguous elements under another shape.
  Tensor reshaped(const Shape& shape) const;
  /// Views [rows, heads · width], whose rows may lie apart, as [rows, heads, width].
  Tensor by_head(Index heads) const;
  Tensor flattened() const { return reshaped({elements()}); }
  Tensor as_column() const { return reshaped({elements(), 1}); }

 private:
  void* data_ = nullptr;
  Shape shape_;
  std::array<Index, Shape::kMaxDims> strides_{};
  DType dtype_ = DType::f32;
  Device device_ = Device::cpu;
};

/// Copies between host views of the same shape and type, whose last axes are contiguous.
void copy_on_host(const Tensor& from, const Tensor& to);

}  // namespace turnout
