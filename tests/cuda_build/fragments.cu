// Compares the emulator's fragment layouts with CuTe's. It needs no GPU.

#include "emulator/fragments.h"

#include <cstdio>
#include <cute/tensor.hpp>

namespace {

using namespace turnout::emulator;

constexpr int kLanes = 32;

// `layout` maps (lane, value) to a number, which `place_of` turns into a place in the matrix.
template <class Layout, class PlaceOf, class Ours>
int count_differences(const char* name, Layout layout, PlaceOf place_of, Ours ours) {
  const int values = cute::size<1>(layout);
  int differences = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int value = 0; value < values; ++value) {
      const Place want = place_of(layout(lane, value)), got = ours(lane, value);
      if (got == want) continue;
      std::fprintf(stderr, "%s: lane %d, value %d is at (%d, %d), but CuTe has (%d, %d)\n", name,
                   lane, value, got.row, got.column, want.row, want.column);
      ++differences;
    }
  }
  std::printf("%s: %d of %d differ\n", name, differences, kLanes * values);
  return differences;
}

// CuTe numbers the elements of A [m, k], C [m, n] and B [n, k] down their columns.
int check_mma() {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  const auto in_16_rows = [](int number) { return Place{number % 16, number / 16}; };
  const auto transposed = [](int number) { return Place{number / 8, number % 8}; };
  int differences = count_differences("a", Traits::ALayout{}, in_16_rows, place_in_a);
  differences += count_differences("b", Traits::BLayout{}, transposed, place_in_b);
  return differences + count_differences("c", Traits::CLayout{}, in_16_rows, place_in_c);
}

// A copy's layouts number bits. The source's says which lane gave an element, and where in its row.
template <class Copy>
int check_ldmatrix(const char* name, bool is_transposed) {
  using Traits = cute::Copy_Traits<Copy>;
  const auto source = cute::right_inverse(cute::upcast<16>(typename Traits::SrcLayout{}));
  return count_differences(
      name, cute::upcast<16>(typename Traits::DstLayout{}),
      [&](int number) { return Place{source(number) % kLanes, source(number) / kLanes}; },
      [&](int lane, int value) { return place_in_loaded(lane, value, is_transposed); });
}

}  // namespace

int main() {
  int differences = check_mma();
  differences += check_ldmatrix<cute::SM75_U32x4_LDSM_N>("ldmatrix", false);
  differences += check_ldmatrix<cute::SM75_U16x8_LDSM_T>("ldmatrix.trans", true);
  return differences == 0 ? 0 : 1;
}
