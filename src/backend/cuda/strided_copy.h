#pragma once

#include "backend/cuda/views.h"

namespace turnout::cuda {

/// Copies [planes, rows, units] between two views, a `Unit` for each index. Strides are in bytes.
template <class Unit>
struct StridedCopy {
  struct View {
    char* data;
    Index plane_stride, row_stride;
  };

  View from, to;
  Index rows, units;

  TURNOUT_DEVICE void operator()(Index i) const {
    const Index line = i / units, plane = line / rows, row = line % rows;
    const auto address = [&](const View& view) {
      return view.data + plane * view.plane_stride + row * view.row_stride +
             (i - line * units) * Index{sizeof(Unit)};
    };
    simt::store(address(to), simt::load<Unit>(address(from)));
  }
};

}  // namespace turnout::cuda
