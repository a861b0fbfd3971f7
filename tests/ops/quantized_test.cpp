#include <cmath>
#include <numeric>

#include "backend/factory.h"
#include "ops/adamw.h"
#include "ops/elementwise.h"
#include "ops/experts.h"
#include "ops/quantized_moments.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

// From the formats' definitions, apart from the code that is tested.
double reference_value(CodeType type, int code) {
  constexpr std::array kE2m1{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  const int exponent = code >> 3 & 15, fraction = code & 7;
  switch (type) {
    case CodeType::e2m1:
      return kE2m1[code & 7] * (code > 7 ? -1 : 1);
    case CodeType::int4:
      return code - 8;
    case CodeType::lloyd4:
      return nibble_levels(type).levels[code];
    case CodeType::int8:
      return code < 128 ? code : code - 256;
    case CodeType::e4m3:
      return std::ldexp(exponent > 0 ? 8 + fraction : 2 * fraction, exponent - 10) *
             (code > 127 ? -1 : 1);
  }
  return NAN;
}

double reference_element(const QuantFormat& format, const Tensor& codes, const Tensor& scales,
                         Index row, Index column) {
  const auto* bytes = codes.row<std::uint8_t>(row);
  const int code =
      format.has_nibbles() ? bytes[column / 2] >> (column % 2 * 4) & 15 : bytes[column];
  const Index down = row / format.block_rows, across = column / format.block_columns;
  const double scale = format.scale == DType::u8
                           ? std::ldexp(1, scales.row<std::uint8_t>(down)[across] - 127)
                       : format.scale == DType::bf16 ? scales.row<Bf16>(down)[across].widen()
                                                     : scales.row<float>(down)[across];
  return reference_value(format.code, code) * scale;
}

constexpr std::array<QuantFormat, 7> kTestedFormats{{{CodeType::e2m1, DType::u8, 1, 32},
                                                     {CodeType::e4m3, DType::f32, 128, 128},
                                                     {CodeType::e4m3, DType::f32, 3, 96},
                                                     {CodeType::int4, DType::bf16, 1, 64},
                                                     {CodeType::int4, DType::f32, 1, 1 << 30},
                                                     kQuantized8Bit,
                                                     kQuantized4Bit}};

class Quantized : public KernelTest {
 protected:
  struct Pair {
    WeightView quantized, plain;
  };

  // Random codes whose parts have these heights, and the same values in a tensor.
  Pair random_pair(const QuantFormat& format, Index experts, const std::vector<Index>& heights,
                   Index columns) {
    const Tensor plain =
        empty({experts, std::accumulate(heights.begin(), heights.end(), Index{0}), columns});
    std::vector<QuantizedRows> parts;
    for (Index top = 0; const Index rows : heights) {
      const Shape blocks{experts, ceil_div(rows, format.block_rows),
                         ceil_div(columns, format.block_columns)};
      const QuantizedRows& part = parts.emplace_back(
          QuantizedRows{random_bytes({experts, rows, format.row_bytes(columns)}, 0, 255),
                        format.scale == DType::u8 ? random_bytes(blocks, 118, 123)
                                                  : random(blocks, format.scale, 0.003F)});
      for (Index line = 0; line < experts * rows; ++line) {
        const Index expert = line / rows, row = line % rows;
        const Tensor codes = part.codes[expert], scales = part.scales[expert];
        const Tensor matrix = plain[expert];
        for (Index column = 0; column < columns; ++column) {
          const auto value =
              static_cast<float>(reference_element(format, codes, scales, row, column));
          if (dtype() == DType::f32) matrix.row<float>(top + row)[column] = value;
          if (dtype() == DType::bf16) matrix.row<Bf16>(top + row)[column] = Bf16::round(value);
        }
      }
      top += rows;
    }
    return {{format, parts, columns, dtype()}, plain};
  }

  Tensor random_bytes(const Shape& shape, Index lowest, Index highest) {
    const Tensor bytes = empty(shape, DType::u8);
    const CounterRng draws(between(0, 1 << 20), 0, "codes");
    for (Index i = 0; i < bytes.elements(); ++i) {
      const auto byte = static_cast<std::uint8_t>(lowest + draws.bits(i) % (highest - lowest + 1));
      bytes.data<std::uint8_t>()[i] = lowest == 0 && (byte & 0x7f) == 0x7f ? byte - 1 : byte;
    }
    return bytes;
  }
};

TEST_P(Quantized, AProjectionEqualsThatOfTheDequantisedMatrixToTheBit) {
  for (std::size_t i = 0; const QuantFormat& format : kTestedFormats) {
    // Each axis in turn is longer than a block of depth or of columns.
    const bool is_wide = i++ % 2 == 0;
    const std::vector<Index> heights{is_wide ? 5 : between(500, 530), between(1, 40)};
    const Pair pair = random_pair(format, 1, heights, is_wide ? between(520, 560) : between(1, 70));
    for (const bool is_back : {false, true}) {
      const auto result_of = [&](const WeightView& stored, const Tensor& input) {
        const WeightView weight = is_back ? stored.transposed() : stored;
        const Tensor out = empty({input.size(0), weight.size(1)}, DType::f32);
        project(context, {weight}, {}, input, {}, out, Write::overwrite);
        return out;
      };
      const Tensor input = random({7, pair.plain.size(is_back ? 1 : 2)});
      EXPECT_TRUE(close(result_of(pair.quantized, input), result_of(pair.plain, input), 0))
          << name_of(format) << (is_back ? " transposed" : "");
    }
  }
}

TEST_P(Quantized, DecodingEqualsTheProjectionOfTheDequantisedMatrixForAnyNumberOfRows) {
  for (std::size_t i = 0; const QuantFormat& format : kTestedFormats) {
    // Some are deeper than the CPU dequantises at once. Whole runs take its fused kernel.
    const Index depth = i == 0 ? 2100 : i == 2 ? 2144 : kQuantRun * between(1, 5);
    const Pair pair = random_pair(format, 1, {5, between(1, 4)}, depth);
    const bool is_transposed = i++ == 4;
    const Tensor input = random({3, pair.plain.size(is_transposed ? 1 : 2)});
    const auto result_of = [&](const WeightView& stored, bool is_decoding, Index rows) {
      const WeightView weight = is_transposed ? stored.transposed() : stored;
      const Tensor out = empty({rows, weight.size(1)}, DType::f32);
      context.set_decoding(is_decoding);
      project(context, {weight}, {}, input.slice(0, 0, rows), {}, out, Write::overwrite);
      return out;
    };
    SCOPED_TRACE(name_of(format));
    const Tensor all = result_of(pair.quantized, true, 3);
    EXPECT_TRUE(close(all, result_of(pair.plain, false, 3), tolerance(0)));
    EXPECT_TRUE(close(result_of(pair.quantized, true, 1), all.slice(0, 0, 1), 0));
  }
}

TEST_P(Quantized, AnExpertLayerEqualsThatOfTheDequantisedStacksToTheBit) {
  // There are more experts than a GPU dequantises at once, and some get no token.
  constexpr Index kExperts = 19, kTokens = 21, kHidden = 40, kWidth = 24, kRank = 8;
  for (const bool is_stored_transposed : {false, true}) {
    const QuantFormat& format = kTestedFormats[is_stored_transposed ? 2 : 6];
    Pair gate_up = is_stored_transposed ? random_pair(format, kExperts, {kHidden}, 2 * kWidth)
                                        : random_pair(format, kExperts, {kWidth, kWidth}, kHidden);
    if (is_stored_transposed)
      gate_up = {gate_up.quantized.transposed(), gate_up.plain.transposed()};
    const Pair down = random_pair(format, kExperts, {kHidden}, kWidth);
    const Tensor lora_a = random({kExperts, kRank, kHidden}, 0.1F);
    const Tensor lora_b = random({kExperts, 2 * kWidth, kRank}, 0.1F);
    const ExpertBatch batch{.input = random({kTokens, kHidden}),
                            .route_weights = random({kTokens, 1}, DType::f32),
                            .plan = RoutePlan::allocate(arena, kTokens, 1, kExperts),
                            .activation = {},
                            .preactivations = empty({9, 2 * kWidth}),
                            .low_rank = {empty({kTokens, kRank})}};
    plan_routes(context, random_integers(kTokens, -1, kExperts - 1).as_column(), batch.plan);
    const Tensor d_out = random({kTokens, kHidden});
    const auto results_of = [&](WeightView Pair::* form) {
      const ExpertWeights weights{{gate_up.*form, lora_a, lora_b, 0.5F}, {down.*form}};
      const Tensor both = empty({2, kTokens, kHidden});
      experts_forward(context, weights, batch, both[0]);
      experts_backward_input(context, weights, batch,
                             ExpertDeltas::allocate(arena, batch, d_out, {}), both[1], {});
      return both;
    };
    EXPECT_TRUE(close(results_of(&Pair::quantized), results_of(&Pair::plain), 0));
  }
}

TEST_P(Quantized, AdamWOnQuantisedMomentsFollowsTheExactOne) {
  constexpr Index kSize = 601, kSteps = 100;
  const auto zeros = [&] {
    const Tensor tensor = empty({kSize}, DType::f32);
    fill(context, tensor, 0);
    return tensor;
  };
  const Tensor gradient = zeros(), codes = empty({kSize}, DType::u16);
  std::fill_n(codes.data<std::uint16_t>(), kSize, 0);
  const std::array<AdamWTensors, 2> both{
      {{zeros(), gradient, zeros(), zeros(), {}},
       {zeros(), gradient, {}, {}, empty({kSize}, DType::bf16), false, codes}}};
  for (Index step = 1; step <= kSteps; ++step) {
    // Gradients are noisy, and differ in size by a factor of a million.
    const CounterRng noise(0, step, "gradient");
    for (Index i = 0; i < kSize; ++i)
      gradient.data<float>()[i] = std::ldexp(0.3F + noise.normal_pair(i).first, -int(i % 20));
    adamw_update(context, both, {step, 0.01, 0.9, 0.99, 1e-8, 0, 1});
  }
  const Array want = both[0].weight, got = both[1].weight;
  const double ratio = inner_product(got, want) / inner_product(want, want);
  const double cosine = ratio * std::sqrt(inner_product(want, want) / inner_product(got, got));
  // The second moment's noise is about 20%, so an element's steps are off by about 10%.
  EXPECT_NEAR(ratio, 1, 0.03);
  EXPECT_GT(cosine, 0.99);
  EXPECT_TRUE(close(both[1].rounded, got, rounding_of(DType::bf16)));
}

TURNOUT_ON_EVERY_KERNEL(Quantized);

TEST(QuantizedMoments, EveryStateSurvivesACheckpoint) {
  for (int code = 0; code < 1 << 16; ++code) {
    const auto state = static_cast<std::uint16_t>(code);
    ASSERT_EQ(moments::with_mean(moments::with_square_mean(moments::square_mean_of(state)),
                                 moments::mean_of(state)),
              state);
  }
}

// Rounding to nearest would leave the second moment where it is for ever.
TEST(QuantizedMoments, AChangeBelowTheResolutionIsKeptOnAverage) {
  constexpr int kDraws = 20000;
  const std::uint16_t state = moments::with_mean(moments::with_square_mean(0x1p-10F), 0x1p-7F);
  const float mean = 0.99F * moments::mean_of(state), square_mean = 0.99F * 0x1p-10F;
  double means = 0, square_means = 0;
  for (std::uint32_t step = 1; step <= kDraws; ++step) {
    const std::uint16_t next = moments::updated(state, mean, square_mean, step);
    means += moments::mean_of(next);
    square_means += moments::square_mean_of(next);
  }
  EXPECT_NEAR(means / kDraws / mean, 1, 0.002);
  EXPECT_NEAR(square_means / kDraws / square_mean, 1, 0.002);
}

TEST(Quantizing, TheErrorIsWhatTheBitsAllowAndZerosStayZeros) {
  constexpr Index kRows = 200, kColumns = 77;
  Context context = cpu_context(2);
  Arena arena;
  const Tensor values = arena.allocate("values", DType::f32, {kRows, kColumns});
  fill_normal(context, values, CounterRng(0, 0, "values"), 0.02F);
  fill(context, values[3], 0);
  scale_in_place(context, values[4], 1e-36F);
  // Uniform 4-bit levels give 8.5% on normal values, and 8-bit ones 16 times less.
  for (const auto& [format, most] : {std::pair(kQuantized4Bit, 0.08), {kQuantized8Bit, 0.0056}}) {
    const Tensor codes = arena.allocate("codes", DType::u8, {kRows, format.row_bytes(kColumns)});
    const Tensor scales = arena.allocate("scales", DType::bf16, {kRows, 3});
    quantize_rows(context, format, values, codes, scales);
    double squares = 0, errors = 0, products = 0;
    for (Index i = 0; i < values.elements(); ++i) {
      const double want = values.data<float>()[i];
      const double got = reference_element(format, codes, scales, i / kColumns, i % kColumns);
      ASSERT_TRUE(want != 0 || got == 0);
      squares += want * want;
      products += got * want;
      errors += (got - want) * (got - want);
    }
    EXPECT_LT(std::sqrt(errors / squares), most) << name_of(format);
    EXPECT_NEAR(products / squares, 1, 1e-3) << name_of(format);
  }
}

}  // namespace
}  // namespace turnout::testing
