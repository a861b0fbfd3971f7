#include "comm/transport.h"

#include <cstring>

#include "core/error.h"

namespace turnout {

void copy_message(const Tensor& from, const Tensor& to) {
  expect(from.shape() == to.shape() && from.dtype() == to.dtype());
  if (from.elements() == 0 || from.data() == to.data()) return;
  if (from.is_contiguous() && to.is_contiguous()) {
    std::memcpy(to.data(), from.data(), from.bytes());
    return;
  }
  for (Index i = 0; i < from.size(0); ++i) copy_message(from[i], to[i]);
}

}  // namespace turnout
