// Round-to-nearest quantisation. It is plain C++ with sums in a fixed order, so that a resumed run
// gets the same codes whatever its threads and its instruction set.

#include <cmath>

#include "backend/cpu/parallel.h"
#include "backend/factory.h"
#include "core/error.h"

namespace turnout {
namespace {

using Run = std::array<float, kQuantRun>;
using RunCodes = std::array<std::uint8_t, kQuantRun>;

// Below this, a block's scale would be subnormal, so it is taken as zeros.
constexpr float kTiniestBlock = 0x1p-100F;

// The element of the largest magnitude, with its sign.
float extreme_of(const Run& run) {
  // With the sign rotated to the lowest bit, floats order by magnitude as integers do.
  std::uint32_t largest = 0;
  for (const float value : run)
    largest = std::max(largest, std::rotl(std::bit_cast<std::uint32_t>(value), 1));
  return std::bit_cast<float>(std::rotr(largest, 1));
}

Bf16 quantize_int8(const Run& run, float extreme, RunCodes& codes) {
  const Bf16 scale = Bf16::round(std::abs(extreme) / 127);
  const float inverse = 1 / scale.widen();
  // Rounding the scale down can take the extreme to 127.5, but no further.
  for (Index i = 0; i < kQuantRun; ++i) {
    const int biased = std::min(static_cast<int>(run[i] * inverse + 128.5F), 255);
    codes[i] = static_cast<std::uint8_t>(biased - 128);
  }
  return scale;
}

// The extreme element is scaled to the lowest level, and each element takes the nearest level. The
// scale is then Σ x² / Σ level · x, which leaves the error orthogonal to the block. A least-squares
// fit would shrink every matrix by 0.6%.
class NibbleQuantizer {
 public:
  explicit NibbleQuantizer(const NibbleLevels& table) : table_(table) {
    for (Index cell = 0, code = 0; cell < std::ssize(nearest_); ++cell) {
      const Index twice = cell - kCellOfZero;
      if (code < 15 && twice >= table.levels[code] + table.levels[code + 1]) ++code;
      nearest_[cell] = static_cast<std::uint8_t>(code);
    }
  }

  Bf16 operator()(const Run& run, float extreme, RunCodes& codes) const {
    const float inverse = 2 * static_cast<float>(table_.levels[0]) / extreme;
    std::array<int, kQuantRun> cells;
    for (Index i = 0; i < kQuantRun; ++i)
      cells[i] = static_cast<int>(run[i] * inverse + kCellOfZero);
    std::array<float, 4> products{}, squares{};
    for (Index i = 0; i < kQuantRun; ++i) {
      codes[i] = nearest_[cells[i]];
      const float scaled = run[i] * inverse;  // Whose square cannot underflow, as x² could.
      products[i % 4] += static_cast<float>(table_.levels[codes[i]]) * scaled;
      squares[i % 4] += scaled * scaled;
    }
    const auto total = [](const auto& sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
    return Bf16::round(total(squares) / total(products) / inverse);
  }

 private:
  // Midpoints between levels are multiples of a half, so cells of that width never straddle one.
  static constexpr int kCellOfZero = 257;

  NibbleLevels table_;
  std::array<std::uint8_t, std::size_t{2} * kCellOfZero + 1> nearest_{};
};

}  // namespace

void quantize_rows(const Context& context, const QuantFormat& format, const Tensor& values,
                   const Tensor& codes, const Tensor& scales) {
  expect(format == kQuantized8Bit || format == kQuantized4Bit);
  const Index columns = values.size(1);
  const NibbleQuantizer quantize_nibbles(nibble_levels(kQuantized4Bit.code));
  cpu::parallel_rows(context, {values.size(0), columns}, [&](Index row, Index, int) {
    for (Index first = 0; first < columns; first += kQuantRun) {
      const Index count = std::min(kQuantRun, columns - first);
      Run run{};
      std::copy_n(values.row<float>(row) + first, count, run.begin());
      const float extreme = extreme_of(run);
      RunCodes own{};
      scales.row<Bf16>(row)[first / kQuantRun] = std::abs(extreme) < kTiniestBlock ? Bf16{}
                                                 : format.has_nibbles()
                                                     ? quantize_nibbles(run, extreme, own)
                                                     : quantize_int8(run, extreme, own);
      for (Index i = 0; format.has_nibbles() && i < kQuantRun / 2; ++i)
        own[i] = static_cast<std::uint8_t>(own[2 * i] | own[2 * i + 1] << 4);
      std::copy_n(own.begin(), format.row_bytes(count),
                  codes.row<std::uint8_t>(row) + format.row_bytes(first));
    }
  });
}

}  // namespace turnout
