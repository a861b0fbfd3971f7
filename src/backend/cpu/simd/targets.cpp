// Highway compiles this file once for each instruction set. The *-inl.h files are its parts: they
// have no include guards, and nothing else includes them.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <type_traits>

#include "backend/cpu/simd/simd.h"
#include "core/system.h"
#include "ops/quantized_moments.h"

// The others would repeat one of the remaining targets' code, or have vectors of unknown size.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_NEON | HWY_ALL_SVE)
#define HWY_TARGET_INCLUDE "backend/cpu/simd/targets.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace turnout::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include "backend/cpu/simd/vectors-inl.h"

#include "backend/cpu/simd/activation-inl.h"
#include "backend/cpu/simd/arithmetic-inl.h"
#include "backend/cpu/simd/dequantize-inl.h"
#include "backend/cpu/simd/multiply-inl.h"
#include "backend/cpu/simd/norm-inl.h"
#include "backend/cpu/simd/pack-inl.h"

#include "backend/cpu/simd/attention-inl.h"
#include "backend/cpu/simd/decode-inl.h"

template <bool kPairs>
constexpr MicroKernel kMicroKernel{
    .depth_per_word = kPairs ? 2 : 1,
    .strip_rows = kStripRows,
    .panel_columns = kPanelColumns,
    .step_words = 1,
    .pack_left = pack_left<kPairs>,
    .pack_right = pack_right<kPairs>,
    .multiply_ahead = multiply<kPairs>,
    .softmax_forward = softmax_forward<kPairs>,
    .softmax_backward = softmax_backward<kPairs>,
};

constexpr Simd kSimd{
    .name = HWY_TARGET == HWY_AVX3_ZEN4          ? "avx512-bf16"
            : HWY_TARGET == HWY_AVX3             ? "avx512"
            : HWY_TARGET == HWY_AVX2             ? "avx2"
            : HWY_TARGET == HWY_NEON_BF16        ? "neon-bf16"
            : HWY_TARGET == HWY_NEON_WITHOUT_AES ? "neon"
                                                 : "baseline",
    .floats = kMicroKernel<false>,
    .pairs = kMicroKernel<true>,
    .has_pair_instruction = HWY_NATIVE_DOT_BF16,
    .dequantize = dequantize,
    .multiply_lines = multiply_lines,
    .multiply_codes = kMultipliesCodes ? multiply_codes : nullptr,
    .mix_lines = mix_lines,
    .scale = scale,
    .sum_lines = sum_lines,
    .dot = dot,
    .add_products = add_products,
    .invert_unit_lower = invert_unit_lower,
    .pointwise = pointwise,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .sigmoid = sigmoid_row,
    .write_columns = write_columns,
    .activate = activate,
    .activate_backward = activate_backward,
    .norm_forward = norm_forward,
    .norm_backward = norm_backward,
    .rotate_forward = rotate_forward,
    .rotate_backward = rotate_backward,
    .adamw = adamw,
    .adamw_quantized = adamw_quantized,
};

#if HWY_TARGET == HWY_AVX3_ZEN4
#include "backend/cpu/simd/amx-inl.h"
#include "backend/cpu/simd/amx_pack-inl.h"

// AMX multiplies only bf16. All else is done with vectors.
constexpr Simd kAmx = [] {
  Simd simd = kSimd;
  simd.name = "amx";
  simd.pairs.strip_rows = simd.pairs.panel_columns = kSquareSide;
  simd.pairs.step_words = kTileSide;
  simd.pairs.pack_left = pack_left_tiles;
  simd.pairs.pack_right = pack_right_tiles;
  simd.pairs.multiply_ahead = multiply_tiles;
  return simd;
}();
#endif

}  // namespace
}  // namespace turnout::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace turnout::cpu {

const std::vector<const Simd*>& runnable_simd() {
  static const std::vector<const Simd*> tables = [] {
#if HWY_ARCH_ARM_A64  // conda-forge's build of Highway does not detect bf16.
    const std::int64_t supported = has_arm_bf16() ? HWY_NEON_BF16 : 0;
#else
    const std::int64_t supported = hwy::SupportedTargets();
#endif
    std::vector<const Simd*> found;
    const auto offer = [&](const Simd* table, std::int64_t targets) {
      if (table != nullptr && (supported & targets) != 0) found.push_back(table);
    };
    if (request_amx()) offer(HWY_CHOOSE_AVX3_ZEN4(kAmx), HWY_AVX3_SPR);
    // Intel processors with the bf16 instruction report SPR, which includes all that ZEN4 uses.
    offer(HWY_CHOOSE_AVX3_ZEN4(kSimd), HWY_AVX3_ZEN4 | HWY_AVX3_SPR);
    offer(HWY_CHOOSE_AVX3(kSimd), HWY_AVX3);
    offer(HWY_CHOOSE_AVX2(kSimd), HWY_AVX2);
    offer(HWY_CHOOSE_NEON_BF16(kSimd), HWY_NEON_BF16);
    const Simd* baseline = &HWY_STATIC_DISPATCH(kSimd);
    if (std::ranges::find(found, baseline) == found.end()) found.push_back(baseline);
    return found;
  }();
  return tables;
}

}  // namespace turnout::cpu
#endif
