// A task takes a block of channels through a block of tokens. The weight's gradient is summed in
// each block of tokens, and then over those in order, so it does not depend on the threads.

#include <algorithm>

#include "backend/cpu/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {
namespace {

constexpr Index kBlockChannels = 256, kBlockTokens = 128;

Index channel_blocks(const CausalConvolution& convolution) {
  return ceil_div(convolution.weight.size(0), kBlockChannels);
}

Index all_blocks(const CausalConvolution& convolution) {
  return channel_blocks(convolution) * ceil_div(convolution.positions.size(0), kBlockTokens);
}

// The weight's column for the token `lag` before.
float& tap_of(const Tensor& weight, Index channel, Index lag) {
  return weight.row<float>(channel)[weight.size(1) - 1 - lag];
}

class ConvolutionBlock {
 public:
  /// Blocks are numbered along the channels first. `scratch` holds (1 + taps) · kBlockChannels.
  ConvolutionBlock(const Simd& simd, const CausalConvolution& convolution, Index number,
                   float* scratch)
      : simd_(simd),
        convolution_(convolution),
        tokens_(convolution.positions.size(0)),
        taps_(convolution.weight.size(1)),
        first_(number % channel_blocks(convolution) * kBlockChannels),
        width_(std::min(kBlockChannels, convolution.weight.size(0) - first_)),
        first_token_(number / channel_blocks(convolution) * kBlockTokens),
        end_token_(std::min(first_token_ + kBlockTokens, tokens_)),
        sums_(scratch) {
    for (Index lag = 0; lag < taps_; ++lag) {
      float* row = weights(lag);
      for (Index c = 0; c < width_; ++c) row[c] = tap_of(convolution.weight, first_ + c, lag);
    }
  }

  void forward(const Tensor& out) const {
    const Tensor& input = convolution_.input;
    const Index cached = input.size(0) - tokens_;
    for (Index token = first_token_; token < end_token_; ++token) {
      prefetch_ahead(input, cached + token);
      prefetch_ahead(out, token);
      convolution_.bias ? simd_.scale(part(convolution_.bias, 0), 1, sums_, width_, false)
                        : clear(sums_, width_);
      for (Index lag = 0; lag <= cached + token && reaches(token, lag); ++lag)
        simd_.add_products(weights(lag), part(input, cached + token - lag), sums_, width_);
      simd_.scale(sums_, 1, part(out, token), width_, false);
    }
  }

  /// Writes its terms of the weight's gradient to `d_weights` [taps, kBlockChannels], if not null.
  void backward(const Tensor& d_out, const Tensor& d_input, float* d_weights) const {
    if (d_weights != nullptr) clear(d_weights, taps_ * kBlockChannels);
    for (Index token = first_token_; token < end_token_; ++token) {
      prefetch_ahead(d_out, token + taps_);
      prefetch_ahead(d_input, token);
      if (d_weights != nullptr) prefetch_ahead(convolution_.input, token);
      clear(sums_, width_);
      for (Index lag = 0; token + lag < tokens_ && reaches(token + lag, lag); ++lag) {
        const Row later = part(d_out, token + lag);
        simd_.add_products(weights(lag), later, sums_, width_);
        if (d_weights == nullptr) continue;
        simd_.add_products(part(convolution_.input, token), later, d_weights + lag * kBlockChannels,
                           width_);
      }
      simd_.scale(sums_, 1, part(d_input, token), width_, false);
    }
  }

 private:
  // Whether the token reads the one `lag` before it.
  bool reaches(Index token, Index lag) const {
    return lag < taps_ && lag <= convolution_.positions.data<Index>()[token];
  }
  float* weights(Index lag) const { return sums_ + (1 + lag) * kBlockChannels; }
  Row part(const Tensor& matrix, Index row) const { return row_of(matrix, row) + first_; }
  // A block's rows are short and far apart, which defeats the hardware prefetcher.
  void prefetch_ahead(const Tensor& matrix, Index row) const {
    constexpr Index kAhead = 6;
    if (row + kAhead < matrix.size(0)) prefetch(part(matrix, row + kAhead), width_);
  }

  const Simd& simd_;
  const CausalConvolution& convolution_;
  Index tokens_, taps_, first_, width_, first_token_, end_token_;
  float* sums_;
};

void for_each_block(Context& context, const CausalConvolution& convolution,
                    FunctionRef<void(const ConvolutionBlock&, Index number)> body) {
  const Arena::Scope scope(context.workspace());
  const Tensor scratch =
      worker_scratch(context, "convolution", (1 + convolution.weight.size(1)) * kBlockChannels);
  parallel_for(context, all_blocks(convolution), [&](Index number, int worker) {
    body({simd_of(context), convolution, number, scratch.row<float>(worker)}, number);
  });
}

// `terms` is [blocks, taps · kBlockChannels].
void sum_over_token_blocks(Context& context, const CausalConvolution& convolution,
                           const Tensor& terms, const Tensor& d_weight, Write write) {
  const Index across = channel_blocks(convolution), taps = d_weight.size(1);
  parallel_for(context, across * taps, [&](Index task, int /*worker*/) {
    const Index first = task / taps * kBlockChannels, lag = task % taps;
    const Index width = std::min(kBlockChannels, d_weight.size(0) - first);
    float sums[kBlockChannels] = {};
    for (Index block = task / taps; block < terms.size(0); block += across)
      simd_of(context).scale(terms.row<float>(block) + lag * kBlockChannels, 1, sums, width, true);
    for (Index c = 0; c < width; ++c) {
      float& total = tap_of(d_weight, first + c, lag);
      total = write == Write::accumulate ? total + sums[c] : sums[c];
    }
  });
}

}  // namespace

void convolve_forward(Context& context, const CausalConvolution& convolution, const Tensor& out) {
  for_each_block(context, convolution,
                 [&](const ConvolutionBlock& block, Index) { block.forward(out); });
}

void convolve_backward(Context& context, const CausalConvolution& convolution, const Tensor& d_out,
                       const Tensor& d_input, const Tensor& d_weight, Write write) {
  const Arena::Scope scope(context.workspace());
  const Shape shape{all_blocks(convolution), convolution.weight.size(1) * kBlockChannels};
  const Tensor terms =
      d_weight ? context.workspace().allocate("convolution.terms", DType::f32, shape) : Tensor();
  for_each_block(context, convolution, [&](const ConvolutionBlock& block, Index number) {
    block.backward(d_out, d_input, d_weight ? terms.row<float>(number) : nullptr);
  });
  if (d_weight) sum_over_token_blocks(context, convolution, terms, d_weight, write);
}

}  // namespace turnout::cpu
