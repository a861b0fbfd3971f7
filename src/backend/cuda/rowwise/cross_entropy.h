#pragma once

#include <cfloat>

#include "backend/cuda/reduce.h"
#include "backend/cuda/rowwise/packs.h"

namespace turnout::cuda {

constexpr int kWideLogitThreads = 512;

/// A block takes one token's logits z. It reads them once for their maximum and their sum together,
/// and once more for the gradient, which it writes over them:
///   loss = log Σ exp(s · z) - s · z[target];  d_z = scale · s · (softmax(s · z) - [is the target])
template <int kBlockThreads>
struct CrossEntropy {
  static constexpr int kThreads = kBlockThreads, kBlocksPerSm = kThreads > simt::kWarp ? 3 : 32;
  static constexpr int kStep = kThreads * kPackElements;

  struct Shared {
    float partials[kThreads / simt::kWarp];
  };

  // `d_logits` overwrites `logits` row for row. Both are padded to a width of whole packs.
  Rows logits, d_logits;  // `d_logits` may be absent.
  const Index *picks, *targets;
  const float* token_weights;  // Each is a further factor of `scale`. It may be null.
  float* losses;
  Index tokens;
  int vocabulary;
  float logit_scale, scale;
  ErrorFlag error_flag;

  TURNOUT_DEVICE Pack load(int column) const {
    const Rows known{logits.data, logits.stride, Index{1} << 40, false, true};
    const Pack z = known.load(simt::block_x(), column);
    return packs::each([&](int i) { return column + i < vocabulary ? z[i] : -INFINITY; });
  }

  /// exp(s · (z - largest))
  TURNOUT_DEVICE float power(float z, float largest) const {
    constexpr float kLog2OfE = 1.44269504F;  // NOLINT(modernize-use-std-numbers): for nvcc too.
    return simt::fast_exp2((z - largest) * (logit_scale * kLog2OfE));
  }

  /// Returns the token's target. If either is out of range, it raises the error flag and returns
  /// -1.
  TURNOUT_DEVICE int target_of(Index token) const {
    const bool is_token = token >= 0 && token < tokens;
    const Index target = is_token ? targets[token] : token;
    if (is_token && target >= 0 && target < vocabulary) return static_cast<int>(target);
    error_flag.raise(ErrorFlag::kRow, target);
    return -1;
  }

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Index token = picks[simt::block_x()];
    const int target = target_of(token), own = simt::thread() * kPackElements;
    const float at_target = target < 0 ? 0 : logits.get(simt::block_x(), target);

    float own_largest = -FLT_MAX, own_sum = 0;
    for (int column = own; column < vocabulary; column += kStep) {
      const Pack z = load(column);
      const float before = own_largest;
      TURNOUT_UNROLL
      for (const float value : z.values) own_largest = fmaxf(own_largest, value);
      own_sum = own_sum * power(before, own_largest) +
                packs::total(packs::each([&](int i) { return power(z[i], own_largest); }));
    }
    const float largest = reduce_block(own_largest, shared.partials, Maximum{});
    const float sum = reduce_block(own_sum * power(own_largest, largest), shared.partials, Sum{});
    if (simt::thread() == 0 && target >= 0) {
      losses[token] = logit_scale * (largest - at_target) + logf(sum);
    }
    if (d_logits.data == nullptr) return;

    const float weight = target < 0 ? 0 : token_weights == nullptr ? 1 : token_weights[token];
    const float factor = logit_scale * (scale * weight) / sum;
    for (int first = 0; first < vocabulary; first += kStep) {
      const int column = first + own;
      const Pack z = column < vocabulary ? load(column) : Pack{};
      // A bf16 gradient at column c overwrites the f32 logit at c / 2, which another thread reads.
      simt::sync_block();
      if (column >= vocabulary) continue;
      d_logits.store(simt::block_x(), column, packs::each([&](int i) {
                       return (power(z[i], largest) - (column + i == target ? sum : 0)) * factor;
                     }));
    }
  }
};

/// out[picks[row]] = input[row]. CrossEntropy has reported any pick that is out of range.
struct ScatterScored {
  Rows input, out;
  const Index* picks;
  Index tokens;

  TURNOUT_DEVICE void operator()(Index row, int cell) const {
    const Index token = picks[row], column = Index{cell} * kPackElements;
    if (token >= 0 && token < tokens) out.store(token, column, input.load(row, column));
  }
};

}  // namespace turnout::cuda
