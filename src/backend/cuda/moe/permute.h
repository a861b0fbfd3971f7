#pragma once

#include "backend/cuda/row_spread.h"
#include "ops/route_pieces.h"

// The kernels of ops/permute.h.

namespace turnout::cuda {

struct PlaceRoutes {
  const Index *chosen, *pieces;
  Index top_k, piece_count, first_token;
  Index* places;

  TURNOUT_DEVICE void operator()(Index route) const {
    places[route] = place_of_route(pieces, piece_count, chosen[route], first_token + route / top_k);
  }
};

/// A thread takes each token. A block counts in shared memory first, since all threads add to a few
/// counters.
struct FindDestinations {
  static constexpr int kThreads = 128, kSharedCounts = 512;

  struct Shared {
    int counts[kSharedCounts];
  };

  const Index* chosen;
  Index tokens, top_k, experts_per_rank, ranks, most;
  bool to_all;
  Index *destinations, *counts;  // The counts start at 0.
  ErrorFlag error_flag;

  TURNOUT_DEVICE void count(Shared& shared, Index at, int more) const {
    if (at < kSharedCounts) {
      simt::atomic_add(&shared.counts[at], more);
    } else {
      simt::atomic_add(counts + at, Index{more});
    }
  }

  /// A token's lowest expert from `first` on, or the number of experts if it has none.
  TURNOUT_DEVICE Index lowest_expert(const Index* own, Index first) const {
    Index lowest = experts_per_rank * ranks;
    for (Index choice = 0; choice < top_k; ++choice) {
      if (own[choice] >= first && own[choice] < lowest) lowest = own[choice];
    }
    return lowest;
  }

  TURNOUT_DEVICE int routes_to(const Index* own, Index rank) const {
    const Index first = rank * experts_per_rank;
    int routes = 0;
    for (Index choice = 0; choice < top_k; ++choice) {
      routes += own[choice] >= first && own[choice] < first + experts_per_rank ? 1 : 0;
    }
    return routes;
  }

  TURNOUT_DEVICE void place(Shared& shared, Index token) const {
    const Index* own = chosen + token * top_k;
    const Index experts = experts_per_rank * ranks;
    for (Index choice = 0; choice < top_k; ++choice) {
      if (own[choice] < -1 || own[choice] >= experts)
        error_flag.raise(ErrorFlag::kExpert, own[choice]);
    }
    Index* list = destinations + token * most;
    Index listed = 0;
    for (; to_all && listed < most; ++listed) {
      list[listed] = listed;
      count(shared, 2 * listed, 1);
    }
    for (Index expert = lowest_expert(own, 0); expert < experts;) {
      const Index rank = static_cast<int>(expert) / static_cast<int>(experts_per_rank);
      if (!to_all && listed == most) {
        error_flag.raise(ErrorFlag::kExpert, expert);
        break;
      }
      if (!to_all) {
        list[listed++] = rank;
        count(shared, 2 * rank, 1);
      }
      count(shared, 2 * rank + 1, routes_to(own, rank));
      expert = lowest_expert(own, (rank + 1) * experts_per_rank);
    }
    for (; listed < most; ++listed) list[listed] = -1;
  }

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const Index used = 2 * ranks < kSharedCounts ? 2 * ranks : kSharedCounts;
    for (Index at = simt::thread(); at < used; at += kThreads) shared.counts[at] = 0;
    simt::sync_block();
    const Index token = Index{simt::block_x()} * kThreads + simt::thread();
    if (token < tokens) place(shared, token);
    simt::sync_block();
    for (Index at = simt::thread(); at < used; at += kThreads) {
      if (shared.counts[at] != 0) simt::atomic_add(counts + at, Index{shared.counts[at]});
    }
  }
};

struct KeepOwnRoutes {
  Index* chosen;
  Index first, count;

  TURNOUT_DEVICE void operator()(Index route) const {
    const Index expert = chosen[route];
    chosen[route] = expert >= first && expert < first + count ? expert - first : -1;
  }
};

/// The source and target of a permutation, whose rows are copied in units. Strides are in bytes.
struct RowTraffic {
  const char* from;
  char* to;
  Index from_stride, to_stride, units;
  RowSpread spread;
  ErrorFlag error_flag;
};

/// to[row] = from[picks[row]].
template <class Unit>
struct GatherRows : RowTraffic {
  const Index* picks;
  Index from_rows;

  TURNOUT_DEVICE void operator()(Index i) const {
    const Index row = spread.row(i), pick = picks[row];
    const bool is_valid = pick >= 0 && pick < from_rows;
    if (!is_valid) error_flag.raise(ErrorFlag::kRow, pick);
    for (Index unit = spread.lane(i); unit < units; unit += spread.lanes()) {
      const Index at = unit * Index{sizeof(Unit)};
      simt::store(to + row * to_stride + at,
                  is_valid ? simt::load<Unit>(from + pick * from_stride + at) : Unit{});
    }
  }
};

/// The same permutation as a scatter, which reads each token once and not once for each route.
template <class Unit>
struct ScatterRows : RowTraffic {
  const Index* places;
  Index places_per_row, to_rows;

  TURNOUT_DEVICE void operator()(Index i) const {
    const Index row = spread.row(i);
    const Index* own = places + row * places_per_row;
    for (Index unit = spread.lane(i); unit < units; unit += spread.lanes()) {
      const Index at = unit * Index{sizeof(Unit)};
      const auto value = simt::load<Unit>(from + row * from_stride + at);
      for (Index each = 0; each < places_per_row; ++each) {
        const Index place = own[each];
        if (place >= 0 && place < to_rows) simt::store(to + place * to_stride + at, value);
      }
    }
  }
};

/// Unpermutes. Each row of `out` sums its own picks, in order, so no atomics are needed.
template <class Source>
struct SumPickedRows {
  static constexpr int kAtOnce = 4;

  Source rows;
  Rows out;
  const Index* picks;
  Index row_count, picks_per_row;
  bool accumulates;
  RowSpread spread;
  ErrorFlag error_flag;

  /// A pick of -1 reads row 0 and adds zeros, so that no branch separates the loads.
  TURNOUT_DEVICE void add_some(const Index* own, Index first, Index column, Pack& sum) const {
    bool counts[kAtOnce];
    Index sources[kAtOnce];
    TURNOUT_UNROLL
    for (int each = 0; each < kAtOnce; ++each) {
      const bool exists = first + each < picks_per_row;
      const Index pick = own[exists ? first + each : first];
      counts[each] = exists && pick >= 0 && pick < row_count;
      sources[each] = counts[each] ? pick : 0;
    }
    Pack terms[kAtOnce];
    TURNOUT_UNROLL
    for (int each = 0; each < kAtOnce; ++each) terms[each] = rows.load(sources[each], column);
    TURNOUT_UNROLL
    for (int each = 0; each < kAtOnce; ++each) {
      TURNOUT_UNROLL
      for (int j = 0; j < kPackElements; ++j) sum[j] += counts[each] ? terms[each][j] : 0;
    }
  }

  TURNOUT_DEVICE void operator()(Index i) const {
    const Index row = spread.row(i);
    const Index* own = picks + row * picks_per_row;
    for (Index each = spread.lane(i); each < picks_per_row; each += spread.lanes()) {
      if (own[each] < -1 || own[each] >= row_count) error_flag.raise(ErrorFlag::kRow, own[each]);
    }
    for (Index column = spread.first_column(i); column < out.width;
         column += spread.column_step()) {
      Pack sum{};
      for (Index first = 0; row_count > 0 && first < picks_per_row; first += kAtOnce) {
        add_some(own, first, column, sum);
      }
      out.write(row, column, sum, accumulates);
    }
  }
};

}  // namespace turnout::cuda
