#pragma once

#include "backend/cuda/views.h"

// A call of attention as its kernels see it. Positions count from the start of a document.

namespace turnout::cuda::flash {

/// Positions are 32-bit, with room for the sum of three.
constexpr Index kMostKeys = Index{1} << 29;
/// A position so far from any other that no mask joins them.
constexpr int kNowhere = 2 * kMostKeys;

TURNOUT_DEVICE int lesser(int a, int b) { return a < b ? a : b; }
TURNOUT_DEVICE int greater(int a, int b) { return a > b ? a : b; }

/// Marks a value that all lanes share. The compiler can then use a uniform register, and need not
/// provide for divergence.
TURNOUT_DEVICE int uniform(int value) { return simt::shuffle(value, 0); }

struct Span {
  int first, end;

  TURNOUT_DEVICE int size() const { return end - first; }
  TURNOUT_DEVICE bool is_empty() const { return end <= first; }
  /// At most `count` positions, from `start` on.
  TURNOUT_DEVICE Span part(int start, int count) const {
    return {start, lesser(start + count, end)};
  }
  TURNOUT_DEVICE Span within(Span other) const {
    return {greater(first, other.first), lesser(end, other.end)};
  }
};

/// Query q sees the `window` keys that end with key q + lead.
struct Mask {
  int lead, window;

  TURNOUT_DEVICE bool shows(int query, int key) const {
    return static_cast<unsigned>(query + lead - key) < static_cast<unsigned>(window);
  }
  /// The same mask, for positions that count from this query and this key.
  TURNOUT_DEVICE Mask from(int query, int key) const { return {lead + query - key, window}; }
  /// Whether each of the first `queries` queries sees each of the first `keys` keys.
  TURNOUT_DEVICE bool shows_all(int queries, int keys) const {
    return lead >= keys - 1 && lead + queries <= window;
  }
  TURNOUT_DEVICE bool shows_any(int queries, int keys) const {
    return lead + queries > 0 && lead - (keys - 1) < window;
  }
  /// The keys that any of the queries sees.
  TURNOUT_DEVICE Span keys_of(Span queries) const {
    return {greater(queries.first + lead - window + 1, 0), queries.end + lead};
  }
  /// The queries, in a document of `length`, that see any of the keys.
  TURNOUT_DEVICE Span queries_of(Span keys, int length) const {
    return Span{keys.first - lead, keys.end - 1 - lead + window}.within({0, length});
  }
};

/// [tokens, heads, width], with any strides.
struct Heads {
  Rows first;  // Head 0's rows. They are marked as aligned only if every head's are.
  Index head_stride;

  /// One head, from token `start` on.
  TURNOUT_DEVICE Rows of(int head, int start) const {
    Rows rows = first;
    rows.data = first.address(start, head * head_stride);
    return rows;
  }
};

/// f32 [heads, tokens].
struct PerQuery {
  float* data;
  Index tokens;

  TURNOUT_DEVICE float* of(int head, int start) const { return data + head * tokens + start; }
};

struct Problem {
  Heads queries, keys, values, out;
  PerQuery log_sum_exp;
  Mask mask;
  int group;  // The number of query heads that share a KV head.
  float scale;
};

/// The backward pass's tensors. ops/attention.h gives the formulas.
struct Gradients {
  Heads d_out, d_queries, d_keys, d_values;
  PerQuery delta;
};

/// A running maximum starts finite, because a window can hide a whole step's keys from a query.
constexpr float kLowestScore = -1e30F;

}  // namespace turnout::cuda::flash
