// A task takes a block of channels through all the tokens, so no sum has two writers.

#include <algorithm>

#include "backend/cpu/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {
namespace {

constexpr Index kBlockChannels = 256;

class ChannelBlock {
 public:
  static Tensor allocate_scratch(Context& context, const CausalConvolution& convolution) {
    return worker_scratch(context, "convolution",
                          (2 * convolution.weight.size(1) + 1) * kBlockChannels);
  }

  ChannelBlock(const Simd& simd, const CausalConvolution& convolution, Index number, float* scratch)
      : simd_(simd),
        convolution_(convolution),
        tokens_(convolution.positions.size(0)),
        taps_(convolution.weight.size(1)),
        first_(number * kBlockChannels),
        width_(std::min(kBlockChannels, convolution.weight.size(0) - first_)),
        sums_(scratch) {
    for (Index lag = 0; lag < taps_; ++lag) {
      for (Index c = 0; c < width_; ++c) weights(lag)[c] = tap(convolution.weight, c, lag);
    }
  }

  void forward(const Tensor& out) const {
    const Tensor& input = convolution_.input;
    const Index cached = input.size(0) - tokens_;
    for (Index token = 0; token < tokens_; ++token) {
      prefetch_ahead(input, cached + token);
      prefetch_ahead(out, token);
      convolution_.bias ? simd_.scale(part(convolution_.bias, 0), 1, sums_, width_, false)
                        : clear(sums_, width_);
      for (Index lag = 0; lag <= cached + token && reaches(token, lag); ++lag)
        simd_.add_products(weights(lag), part(input, cached + token - lag), sums_, width_);
      simd_.scale(sums_, 1, part(out, token), width_, false);
    }
  }

  void backward(const Tensor& d_out, const Tensor& d_input, const Tensor& d_weight,
                Write write) const {
    clear(d_weights(0), taps_ * kBlockChannels);
    for (Index token = 0; token < tokens_; ++token) {
      prefetch_ahead(d_out, token + taps_);
      prefetch_ahead(d_input, token);
      if (d_weight) prefetch_ahead(convolution_.input, token);
      clear(sums_, width_);
      for (Index lag = 0; token + lag < tokens_ && reaches(token + lag, lag); ++lag) {
        const Row later = part(d_out, token + lag);
        simd_.add_products(weights(lag), later, sums_, width_);
        if (d_weight)
          simd_.add_products(part(convolution_.input, token), later, d_weights(lag), width_);
      }
      simd_.scale(sums_, 1, part(d_input, token), width_, false);
    }
    for (Index lag = 0; d_weight && lag < taps_; ++lag) {
      for (Index c = 0; c < width_; ++c) {
        float& total = tap(d_weight, c, lag);
        total = write == Write::accumulate ? total + d_weights(lag)[c] : d_weights(lag)[c];
      }
    }
  }

 private:
  // Whether the token reads the one `lag` before it.
  bool reaches(Index token, Index lag) const {
    return lag < taps_ && lag <= convolution_.positions.data<Index>()[token];
  }
  float& tap(const Tensor& weight, Index channel, Index lag) const {
    return weight.row<float>(first_ + channel)[taps_ - 1 - lag];
  }
  float* weights(Index lag) const { return sums_ + (1 + lag) * kBlockChannels; }
  float* d_weights(Index lag) const { return weights(taps_ + lag); }
  Row part(const Tensor& matrix, Index row) const { return row_of(matrix, row) + first_; }
  // A block's rows are short and far apart, which defeats the hardware prefetcher.
  void prefetch_ahead(const Tensor& matrix, Index row) const {
    constexpr Index kAhead = 6;
    if (row + kAhead < matrix.size(0)) prefetch(part(matrix, row + kAhead), width_);
  }

  const Simd& simd_;
  const CausalConvolution& convolution_;
  Index tokens_, taps_, first_, width_;
  float* sums_;
};

void for_each_channel_block(Context& context, const CausalConvolution& convolution,
                            FunctionRef<void(const ChannelBlock&)> body) {
  const Arena::Scope scope(context.workspace());
  const Tensor scratch = ChannelBlock::allocate_scratch(context, convolution);
  parallel_for(context, ceil_div(convolution.weight.size(0), kBlockChannels),
               [&](Index number, int worker) {
                 body({simd_of(context), convolution, number, scratch.row<float>(worker)});
               });
}

}  // namespace

void convolve_forward(Context& context, const CausalConvolution& convolution, const Tensor& out) {
  for_each_channel_block(context, convolution,
                         [&](const ChannelBlock& block) { block.forward(out); });
}

void convolve_backward(Context& context, const CausalConvolution& convolution, const Tensor& d_out,
                       const Tensor& d_input, const Tensor& d_weight, Write write) {
  for_each_channel_block(context, convolution, [&](const ChannelBlock& block) {
    block.backward(d_out, d_input, d_weight, write);
  });
}

}  // namespace turnout::cpu
