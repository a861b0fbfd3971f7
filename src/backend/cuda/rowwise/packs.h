#pragma once

#include "backend/cuda/views.h"

// Arithmetic on packs, element by element.

namespace turnout::cuda::packs {

template <class Function>
TURNOUT_DEVICE Pack each(const Function& of_element) {
  Pack pack;
  TURNOUT_UNROLL
  for (int i = 0; i < kPackElements; ++i) pack[i] = of_element(i);
  return pack;
}

TURNOUT_DEVICE Pack plus(const Pack& a, const Pack& b) {
  return each([&](int i) { return a[i] + b[i]; });
}

TURNOUT_DEVICE Pack times(const Pack& a, const Pack& b) {
  return each([&](int i) { return a[i] * b[i]; });
}

TURNOUT_DEVICE Pack times(const Pack& a, float factor) {
  return each([&](int i) { return a[i] * factor; });
}

TURNOUT_DEVICE float total(const Pack& a) {
  return ((a[0] + a[1]) + (a[2] + a[3])) + ((a[4] + a[5]) + (a[6] + a[7]));
}

TURNOUT_DEVICE float dot(const Pack& a, const Pack& b) { return total(times(a, b)); }

}  // namespace turnout::cuda::packs
