#pragma once

// Which element of a matrix each lane holds, by the PTX manual. tests/cuda_build compares these
// with CuTe's, so that the kernels and the emulator cannot share a mistake.

namespace turnout::emulator {

struct Place {
  int row, column;

  bool operator==(const Place&) const = default;
};

// For mma.m16n8k16. `value` counts a lane's elements, two to a register of bf16.

/// The place in the A operand [16, 16] of values 0 to 7.
constexpr Place place_in_a(int lane, int value) {
  return {lane / 4 + value / 2 % 2 * 8, lane % 4 * 2 + value % 2 + value / 4 * 8};
}

/// The place in the B operand [16, 8] of values 0 to 3.
constexpr Place place_in_b(int lane, int value) {
  return {lane % 4 * 2 + value % 2 + value / 2 * 8, lane / 4};
}

/// The place in the accumulator [16, 8] of values 0 to 3.
constexpr Place place_in_c(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

/// For ldmatrix.x4 and values 0 to 7. `row` is the lane that gave the address.
constexpr Place place_in_loaded(int lane, int value, bool is_transposed) {
  const int outer = lane / 4, inner = lane % 4 * 2 + value % 2;
  return {value / 2 * 8 + (is_transposed ? inner : outer), is_transposed ? outer : inner};
}

}  // namespace turnout::emulator
