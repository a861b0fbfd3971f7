#pragma once

#include "core/host_device.h"
#include "core/integers.h"

// The arguments of the chunked scan, as plain data that both back ends' kernels take.

namespace turnout {

constexpr int kScanChunk = 64;

/// A matrix of f32 or bf16 whose rows are contiguous, or its transpose.
struct ScanMatrix {
  char* data = nullptr;
  Index stride = 0;
  bool is_bf16 = false, is_transposed = false;

  static TURNOUT_HOST_DEVICE ScanMatrix of(float* values, Index stride) {
    return {reinterpret_cast<char*>(values), stride};
  }
  TURNOUT_HOST_DEVICE ScanMatrix transposed() const { return {data, stride, is_bf16, true}; }
  /// An element of an f32 matrix, as it is stored.
  TURNOUT_HOST_DEVICE float& operator()(int row, int column) const {
    return reinterpret_cast<float*>(data)[row * stride + column];
  }
};

/// [tokens, heads, width]
struct ScanHeads {
  ScanMatrix first{};
  Index head_stride = 0;

  /// One head's rows, from a token on.
  TURNOUT_HOST_DEVICE ScanMatrix at(Index token, int head) const {
    const Index offset = token * first.stride + head * head_stride;
    return {first.data + offset * (first.is_bf16 ? 2 : 4), first.stride, first.is_bf16};
  }
};

/// What each row of a matrix is multiplied by.
struct RowFactors {
  const float* each = nullptr;
  float all = 1;

  TURNOUT_HOST_DEVICE float operator[](int row) const {
    return each != nullptr ? all * each[row] : all;
  }
};

/// The FLOPs of the scan's products, for one token and head. They are of three sizes: with the
/// state, and within the chunk over keys or over values. The backward pass repeats most of the
/// forward's.
constexpr double scan_flops(Index key_dim, Index value_dim, bool has_delta_rule, bool is_backward) {
  const Index with_state = is_backward ? (has_delta_rule ? 9 : 5) : (has_delta_rule ? 3 : 2);
  const Index over_keys = is_backward ? (has_delta_rule ? 6 : 3) : (has_delta_rule ? 2 : 1);
  const Index over_values = is_backward ? (has_delta_rule ? 6 : 2) : (has_delta_rule ? 2 : 1);
  return 2 * static_cast<double>(with_state * key_dim * value_dim +
                                 kScanChunk * (over_keys * key_dim + over_values * value_dim));
}

/// Recurrence and RecurrenceGradients describe these. What is absent is null.
struct ScanCall {
  Index tokens;
  int heads, group, key_dim, value_dim;  // `group` heads share a key head.
  ScanHeads queries, keys, values;
  ScanHeads out;  // In the backward pass it is the output's gradient.
  const float *step_logits, *strength_logits, *a_log, *step_bias, *skip;
  float min_step, max_step;
  float *first_state = nullptr, *last_state = nullptr;

  bool is_backward = false;
  ScanHeads d_queries{}, d_keys{}, d_values{};  // All have `heads` heads.
  float *d_step_logits = nullptr, *d_strength_logits = nullptr;
  float *a_log_terms = nullptr, *skip_terms = nullptr;
  float *d_first_state = nullptr, *d_last_state = nullptr;

  /// Rows in scratch have room for whole vectors, and one more so that they spread over the cache's
  /// sets.
  static TURNOUT_HOST_DEVICE Index padded(int width) { return Index{(width + 15) / 16 + 1} * 16; }
  TURNOUT_HOST_DEVICE Index state_floats() const { return key_dim * padded(value_dim); }
  /// The room for one head's states, one for each chunk but a document's first.
  TURNOUT_HOST_DEVICE Index checkpoint_floats() const {
    return is_backward ? tokens / kScanChunk * state_floats() : 0;
  }
};

}  // namespace turnout
