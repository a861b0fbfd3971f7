#pragma once

#include "backend/cuda/moe/routing_scores.h"

// Counting the experts' loads, and balancing them by the auxiliary loss or by the bias.

namespace turnout::cuda {

/// Counts the tokens that are not padding, and their routes to each expert, in each part of the
/// tokens. A block takes a chunk of one part. All the outputs start at 0.
template <class Counter>
struct CountExpertLoads {
  static constexpr int kThreads = 256;
  static constexpr int kChunkTokens = kThreads;
  static constexpr int kSharedExperts = 1024;  // Further experts are counted in global memory.

  struct Shared {
    int loads[kSharedExperts];
    int partials[kThreads / simt::kWarp];
  };

  const Index* routes;  // [tokens, top_k]
  Index tokens, part_length;
  int chunks_per_part, top_k, experts;
  int choices;       // Only a token's first `choices` routes are counted.
  Counter* loads;    // [parts, experts]
  int* real_tokens;  // [parts]
  int* real_parts;   // Counts the parts that are not all padding. Optional.

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Index part = simt::block_x() / chunks_per_part;
    const Index first =
        part * part_length + Index{simt::block_x() % chunks_per_part} * kChunkTokens;
    const Index end = std::min(std::min(first + kChunkTokens, (part + 1) * part_length), tokens);
    if (first >= end) return;
    const int near = choices == 0 ? 0 : std::min(experts, +kSharedExperts);
    for (int e = simt::thread(); e < near; e += kThreads) shared.loads[e] = 0;

    const Index token = first + simt::thread();
    const int is_real = token < end && routes[token * top_k] >= 0 ? 1 : 0;
    const int real = reduce_block(is_real, shared.partials, Sum{});
    if (simt::thread() == 0 && real > 0) {
      const bool is_first = simt::atomic_add(real_tokens + part, real) == 0;
      if (is_first && real_parts != nullptr) simt::atomic_add(real_parts, 1);
    }

    const int count = static_cast<int>(end - first) * choices;
    for (int i = simt::thread(); i < count; i += kThreads) {
      const Index expert = routes[(first + i / choices) * top_k + i % choices];
      if (expert >= near) {
        simt::atomic_add(loads + part * experts + expert, Counter{1});
      } else if (expert >= 0) {
        simt::atomic_add(&shared.loads[expert], 1);
      }
    }
    simt::sync_block();
    for (int e = simt::thread(); e < near; e += kThreads) {
      const Counter load = shared.loads[e];
      if (load > 0) simt::atomic_add(loads + part * experts + e, load);
    }
  }
};

/// aux_gradient = experts · share of the load / (real tokens · real parts), with a warp for each
/// part. With no load, the shares are equal.
struct FillAuxGradient {
  static constexpr int kThreads = simt::kWarp;

  const Index* counts;  // If null, `aux_gradient` itself holds the loads, as int.
  float* aux_gradient;
  const int *real_tokens, *real_parts;  // `real_parts` is null if there is one part.
  int experts;
  ErrorFlag error_flag;

  TURNOUT_DEVICE void operator()() const {
    float* row = aux_gradient + Index{simt::block_x()} * experts;
    const auto load_on = [&](int expert) {
      const Index load = counts != nullptr ? counts[expert] : simt::load<int>(row + expert);
      if (load < 0) error_flag.raise(ErrorFlag::kCount, load);
      return load < 0 ? 0 : static_cast<double>(load);
    };
    double total = 0;
    for (int e = simt::lane(); e < experts; e += simt::kWarp) total += load_on(e);
    total = reduce_warp(total, Sum{});
    const Index divisor =
        Index{real_tokens[simt::block_x()]} * (real_parts != nullptr ? *real_parts : 1);
    for (int e = simt::lane(); e < experts; e += simt::kWarp) {
      const double relative = total > 0 ? load_on(e) * experts / total : 1;
      row[e] = static_cast<float>(relative / static_cast<double>(divisor > 0 ? divisor : 1));
    }
  }
};

/// The kernel of `update_router_bias`, which runs as one warp.
struct UpdateRouterBias {
  static constexpr int kThreads = simt::kWarp;

  const Index* counts;
  float* bias;
  Index experts, first, own;
  float rate;

  TURNOUT_DEVICE void operator()() const {
    Index total = 0;
    for (Index e = simt::lane(); e < experts; e += simt::kWarp) total += counts[e];
    total = reduce_warp(total, Sum{});
    for (Index e = simt::lane(); e < own; e += simt::kWarp) {
      const Index excess = counts[first + e] * experts - total;
      if (excess != 0) bias[e] += excess > 0 ? -rate : rate;
    }
  }
};

}  // namespace turnout::cuda
