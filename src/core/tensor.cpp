#include "core/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace turnout {

Shape::Shape(std::initializer_list<Index> sizes) : ndim_(static_cast<int>(sizes.size())) {
  expect(ndim_ <= kMaxDims);
  std::ranges::copy(sizes, sizes_.begin());
}

Index Shape::elements() const {
  Index product = 1;
  for (const Index size : *this) {
    if (size < 0 || __builtin_mul_overflow(product, size, &product) || product > Index{1} << 56) {
      refuse("a tensor of shape {} cannot exist; check the sizes that it comes from", to_string());
    }
  }
  return product;
}

Shape Shape::with(int axis, Index size) const {
  Shape changed = *this;
  changed.sizes_[axis] = size;
  return changed;
}

std::string Shape::to_string() const { return fmt::format("[{}]", fmt::join(*this, ", ")); }

Tensor::Tensor(void* data, DType dtype, const Shape& shape, Device device)
    : data_(data), shape_(shape), dtype_(dtype), device_(device) {
  Index stride = 1;
  for (int axis = ndim() - 1; axis >= 0; --axis) {
    strides_[axis] = stride;
    stride *= size(axis);
  }
}

Tensor Tensor::strided(void* data, DType dtype, std::span<const Index> sizes,
                       std::span<const Index> strides, Device device) {
  expect(sizes.size() <= Shape::kMaxDims && sizes.size() == strides.size());
  Tensor view(data, dtype, {}, device);
  view.shape_.ndim_ = static_cast<int>(sizes.size());
  std::ranges::copy(sizes, view.shape_.sizes_.begin());
  std::ranges::copy(strides, view.strides_.begin());
  return view;
}

bool Tensor::is_contiguous() const {
  Index dense = 1;
  for (int axis = ndim() - 1; axis >= 0; --axis) {
    if (size(axis) > 1 && stride(axis) != dense) return elements() == 0;
    dense *= size(axis);
  }
  return true;
}

Tensor Tensor::operator[](Index index) const {
  expect(ndim() > 1);
  Tensor view = slice(0, index, 1);
  view.shape_.sizes_ = {size(1), size(2), 0};
  view.strides_ = {stride(1), stride(2), 0};
  --view.shape_.ndim_;
  return view;
}

Tensor Tensor::slice(int axis, Index first, Index count) const {
  expect(axis < ndim() && first >= 0 && count >= 0 && first + count <= size(axis));
  Tensor view = *this;
  view.shape_.sizes_[axis] = count;
  if (data_ != nullptr) view.data_ = data() + first * stride(axis) * size_of(dtype_);
  return view;
}

Tensor Tensor::transposed() const {
  expect(ndim() >= 2);
  Tensor view = *this;
  std::swap(view.shape_.sizes_[ndim() - 2], view.shape_.sizes_[ndim() - 1]);
  std::swap(view.strides_[ndim() - 2], view.strides_[ndim() - 1]);
  return view;
}

Tensor Tensor::reshaped(const Shape& shape) const {
  expect(is_contiguous() && shape.elements() == elements());
  return {data_, dtype_, shape, device_};
}

Tensor Tensor::by_head(Index heads) const {
  expect(ndim() == 2 && size(1) % heads == 0 && (stride(1) == 1 || size(1) == 1));
  const Index width = size(1) / heads;
  return strided(data_, dtype_, std::array{size(0), heads, width},
                 std::array{stride(0), width, Index{1}}, device_);
}

void copy_on_host(const Tensor& from, const Tensor& to) {
  expect(from.shape() == to.shape() && from.dtype() == to.dtype());
  expect(from.device() == Device::cpu && to.device() == Device::cpu);
  if (from.elements() == 0 || from.data() == to.data()) return;
  if (from.is_contiguous() && to.is_contiguous()) {
    std::memcpy(to.data(), from.data(), from.bytes());
    return;
  }
  for (Index i = 0; i < from.size(0); ++i) copy_on_host(from[i], to[i]);
}

}  // namespace turnout
