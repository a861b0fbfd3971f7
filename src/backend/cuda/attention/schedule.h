#pragma once

#include "backend/cuda/attention/problem.h"

// Which block takes which rows. Documents are cut into tiles that never cross a boundary, so a
// document's results do not depend on what it is packed with.

namespace turnout::cuda::flash {

/// A tile of the document at [start, start + length), or none if the length is 0. `level` is its
/// cost: under a causal mask, query tile `level` visits level + 1 tiles of keys, and the key tile
/// that is `level` from the end visits as many tiles of queries.
struct alignas(kPackBytes) ListedTile {
  int start, length, level;
};

/// One block lists the tiles by a counting sort, the highest level first, and lists none if the
/// offsets are bad. The order within a level follows the atomics, and changes no result.
struct ListTiles {
  static constexpr int kThreads = 128;
  static constexpr int kBuckets = kThreads;  // The last bucket also takes every higher level.

  struct Shared {
    int counts[kBuckets], places[kBuckets];
    int errors;
  };

  const Index* offsets;
  Index documents, tokens;
  int tile_rows, capacity;
  ListedTile* tiles;
  ErrorFlag error_flag;

  TURNOUT_DEVICE void operator()(Shared& shared) const {
    const int thread = simt::thread();
    shared.counts[thread] = 0;
    if (thread == 0) shared.errors = 0;
    simt::sync_block();
    if (!check_offsets()) simt::atomic_add(&shared.errors, 1);
    simt::sync_block();
    const Index usable = shared.errors == 0 ? documents : 0;
    for_each_tile(usable,
                  [&](ListedTile, int bucket) { simt::atomic_add(&shared.counts[bucket], 1); });
    simt::sync_block();
    int before = 0, total = 0;
    for (int bucket = 0; bucket < kBuckets; ++bucket) {
      total += shared.counts[bucket];
      if (bucket > thread) before += shared.counts[bucket];
    }
    shared.places[thread] = before;
    simt::sync_block();
    for_each_tile(usable, [&](ListedTile tile, int bucket) {
      tiles[simt::atomic_add(&shared.places[bucket], 1)] = tile;
    });
    for (int i = total + thread; i < capacity; i += kThreads) tiles[i] = {};
  }

  TURNOUT_DEVICE bool check_offsets() const {
    for (Index i = simt::thread(); i <= documents; i += kThreads) {
      const Index offset = offsets[i];
      const bool rises = i == 0 ? offset == 0 : offset >= offsets[i - 1];
      if (rises && (i == documents ? offset == tokens : offset <= tokens)) continue;
      error_flag.raise(ErrorFlag::kOffsets, i == 0 ? 0 : i - 1);
      return false;
    }
    return true;
  }

  template <class Visit>
  TURNOUT_DEVICE void for_each_tile(Index count, Visit visit) const {
    for (Index document = simt::thread(); document < count; document += kThreads) {
      const auto start = static_cast<int>(offsets[document]);
      const auto length = static_cast<int>(offsets[document + 1]) - start;
      for (int level = (length + tile_rows - 1) / tile_rows - 1; level >= 0; --level) {
        visit(ListedTile{start, length, level}, lesser(level, kBuckets - 1));
      }
    }
  }
};

/// What one block computes.
struct Task {
  int start, length;  // The document's tokens. A block with a length of 0 has nothing to do.
  int head;
  Span rows;

  TURNOUT_DEVICE int first_token() const { return start + rows.first; }
  /// At most `count` rows, from the tile's row `row` on.
  TURNOUT_DEVICE Span part(int row, int count) const { return rows.part(rows.first + row, count); }
};

/// Blocks start in the order of x and then y. So y counts sections of heads whose inputs fit in L2
/// together, and x goes down the list with a section's heads innermost.
struct Schedule {
  const ListedTile* tiles;
  int section_heads;

  template <int kRows>
  TURNOUT_DEVICE Task query_task() const {
    const ListedTile tile = listed();
    return task_of(tile, tile.level * kRows, kRows);
  }

  template <int kRows>
  TURNOUT_DEVICE Task key_task() const {
    const ListedTile tile = listed();
    return task_of(tile, ((tile.length - 1) / kRows - tile.level) * kRows, kRows);
  }

  TURNOUT_DEVICE ListedTile listed() const {
    const ListedTile tile = tiles[simt::block_x() / section_heads];
    return {uniform(tile.start), uniform(tile.length), uniform(tile.level)};
  }

  TURNOUT_DEVICE Task task_of(ListedTile tile, int first, int rows) const {
    return {tile.start, tile.length,
            simt::block_y() * section_heads + simt::block_x() % section_heads,
            Span{0, tile.length}.part(first, rows)};
  }
};

}  // namespace turnout::cuda::flash
