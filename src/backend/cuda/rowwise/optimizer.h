#pragma once

#include "backend/cuda/reduce.h"
#include "backend/cuda/rowwise/packs.h"
#include "ops/adamw_factors.h"
#include "ops/quantized_moments.h"

// Multi-tensor kernels, as in Apex's multi_tensor_apply. A launch carries a table of tensor slices
// in its arguments, so nothing is uploaded, and each block takes a chunk of one slice.

namespace turnout::cuda {

template <class Slice, int kRoom>
struct SliceTable {
  static constexpr int kMostSlices = kRoom;

  Slice slices[kRoom];
  int first_blocks[kRoom];
  int count;

  /// The slice that this block works on.
  TURNOUT_DEVICE int find() const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_blocks[middle] <= simt::block_x() ? low : high) = middle;
    }
    return low;
  }
};

struct SquaredSlice {
  char* data;
  Index size;
  bool is_bf16;
};

/// Writes the sum of squares of each block's chunk.
struct SumChunkSquares {
  static constexpr int kThreads = 128, kChunk = 16384;

  struct Shared {
    float partials[kThreads / simt::kWarp];
  };

  SliceTable<SquaredSlice, 128> table;
  float* sums;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const int found = table.find();
    const SquaredSlice slice = table.slices[found];
    const Index first = Index{simt::block_x() - table.first_blocks[found]} * kChunk;
    const Index size = slice.size - first < kChunk ? slice.size - first : kChunk;
    const Rows whole{slice.data, 0, slice.size, slice.is_bf16, false};
    // The elements before a boundary of 16 bytes go one by one, so that the rest go in packs.
    const auto start = reinterpret_cast<std::uintptr_t>(whole.address(0, first));
    const auto lead = static_cast<Index>((0 - start) % kPackBytes >> (slice.is_bf16 ? 1 : 2));
    float sum = 0;
    if (simt::thread() < lead && simt::thread() < size) {
      const float value = whole.get(0, first + simt::thread());
      sum = value * value;
    }
    const Rows rest{whole.address(0, first + lead), 0, size - lead, slice.is_bf16, true};
    for (int at = simt::thread() * kPackElements; at < rest.width; at += kThreads * kPackElements) {
      const Pack pack = rest.load(0, at);
      sum += packs::dot(pack, pack);
    }
    sum = reduce_block(sum, shared.partials, Sum{});
    if (simt::thread() == 0) sums[simt::block_x()] = sum;
  }
};

/// One block adds up the chunks' sums.
struct AddChunkSums {
  static constexpr int kThreads = 512;

  struct Shared {
    double partials[kThreads / simt::kWarp];
  };

  const float* sums;
  Index count;
  double* total;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    double sum = 0;
    for (Index i = simt::thread(); i < count; i += kThreads) sum += sums[i];
    sum = reduce_block(sum, shared.partials, Sum{});
    if (simt::thread() == 0) *total = sum;
  }
};

// Flushes tiny moments to zero to match the CPU, where subnormal arithmetic is slow.
TURNOUT_DEVICE float flushed_moment(float x) { return fabsf(x) < 1e-36F ? 0 : x; }

// Every rounding is spelled out, so that all paths give the same bits, and with them any cut of
// a parameter into slices.
TURNOUT_DEVICE void update_element(const AdamWFactors& f, float& weight, float gradient,
                                   float& mean, float& square_mean, float decay) {
  const float g = gradient * f.gradient_scale;
  const float first = fmaf(mean, f.beta1, g * f.gain1);
  const float second = fmaf(square_mean, f.beta2, g * f.gain2 * g);
  const float spread = fmaf(sqrtf(second), f.correction2, f.epsilon);
  weight = fmaf(-f.step_size, first / spread, weight * decay);
  mean = flushed_moment(first);
  square_mean = flushed_moment(second);
}

struct AdamWSlice {
  float *weight, *gradient, *mean, *square_mean;
  std::uint16_t* rounded;  // May be null.
  Index size;
  bool decays;
  bool is_wide;  // The f32 arrays are aligned to 16 bytes, and `size` is a multiple of 4.
};

/// ops/adamw_factors.h gives the formula.
struct UpdateAdamW {
  static constexpr int kThreads = 128, kChunk = 4096, kQuad = 4;

  struct alignas(kPackBytes) Quad {
    float at[kQuad];
  };

  SliceTable<AdamWSlice, 64> table;
  AdamWFactors factors;

  static TURNOUT_DEVICE void store_rounded(std::uint16_t* to, const Quad& weight) {
    const std::uint64_t bits = simt::round_pair(weight.at[0], weight.at[1]) |
                               std::uint64_t{simt::round_pair(weight.at[2], weight.at[3])} << 32;
    if (reinterpret_cast<std::uintptr_t>(to) % sizeof bits == 0) return simt::store(to, bits);
    TURNOUT_UNROLL
    for (int i = 0; i < kQuad; ++i) to[i] = static_cast<std::uint16_t>(bits >> (16 * i));
  }

  TURNOUT_DEVICE void update_quad(const AdamWSlice& slice, Index at, float decay) const {
    const auto gradient = simt::load<Quad>(slice.gradient + at);
    auto weight = simt::load<Quad>(slice.weight + at), mean = simt::load<Quad>(slice.mean + at),
         square_mean = simt::load<Quad>(slice.square_mean + at);
    TURNOUT_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      update_element(factors, weight.at[i], gradient.at[i], mean.at[i], square_mean.at[i], decay);
    }
    simt::store(slice.weight + at, weight);
    simt::store(slice.mean + at, mean);
    simt::store(slice.square_mean + at, square_mean);
    if (slice.rounded != nullptr) store_rounded(slice.rounded + at, weight);
  }

  TURNOUT_DEVICE void update_one(const AdamWSlice& slice, Index at, float decay) const {
    float weight = slice.weight[at], mean = slice.mean[at], square_mean = slice.square_mean[at];
    update_element(factors, weight, slice.gradient[at], mean, square_mean, decay);
    slice.weight[at] = weight;
    slice.mean[at] = mean;
    slice.square_mean[at] = square_mean;
    if (slice.rounded != nullptr) {
      slice.rounded[at] = static_cast<std::uint16_t>(simt::round_pair(weight, 0));
    }
  }

  TURNOUT_DEVICE void operator()() const {
    const int found = table.find();
    const AdamWSlice slice = table.slices[found];
    const Index first = Index{simt::block_x() - table.first_blocks[found]} * kChunk;
    const Index end = first + kChunk < slice.size ? first + kChunk : slice.size;
    const float decay = slice.decays ? factors.decay : 1;
    if (slice.is_wide) {
      for (Index at = first + Index{simt::thread()} * kQuad; at < end;
           at += Index{kThreads} * kQuad)
        update_quad(slice, at, decay);
    } else {
      for (Index at = first + simt::thread(); at < end; at += kThreads)
        update_one(slice, at, decay);
    }
  }
};

struct QuantizedAdamWSlice {
  float *weight, *gradient;
  std::uint16_t *moments, *rounded;  // The second may be null.
  Index size;
  bool decays;
};

/// The same update on the state of ops/quantized_moments.h.
struct UpdateQuantizedAdamW {
  static constexpr int kThreads = 128, kChunk = 4096;

  SliceTable<QuantizedAdamWSlice, 64> table;
  AdamWFactors factors;

  TURNOUT_DEVICE void operator()() const {
    const int found = table.find();
    const QuantizedAdamWSlice slice = table.slices[found];
    const Index first = Index{simt::block_x() - table.first_blocks[found]} * kChunk;
    const Index end = first + kChunk < slice.size ? first + kChunk : slice.size;
    for (Index at = first + simt::thread(); at < end; at += kThreads) {
      const std::uint16_t state = slice.moments[at];
      float weight = slice.weight[at];
      float mean = moments::mean_of(state), square_mean = moments::square_mean_of(state);
      update_element(factors, weight, slice.gradient[at], mean, square_mean,
                     slice.decays ? factors.decay : 1);
      slice.weight[at] = weight;
      slice.moments[at] = moments::updated(state, mean, square_mean, factors.step);
      if (slice.rounded != nullptr)
        slice.rounded[at] = static_cast<std::uint16_t>(simt::round_pair(weight, 0));
    }
  }
};

}  // namespace turnout::cuda
