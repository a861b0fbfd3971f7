#pragma once

#include "backend/cuda/rowwise/packs.h"

// The embedding's kernels. Where a step takes a `cell`, that is one pack of the hidden width.

namespace turnout::cuda {

struct EmbedToken {
  Rows table, out;
  const Index* ids;
  Index vocabulary;
  ErrorFlag error_flag;

  TURNOUT_DEVICE void operator()(Index token, int cell) const {
    const Index id = ids[token], column = Index{cell} * kPackElements;
    const bool exists = id >= 0 && id < vocabulary;
    if (!exists) error_flag.raise(ErrorFlag::kRow, id);
    out.store(token, column, exists ? table.load(id, column) : Pack{});
  }
};

/// Lists the (id, token) pairs to sort. A token that adds to no row gets the key `vocabulary`.
struct ListTokenIds {
  const Index* ids;
  Index vocabulary, frozen_id;
  std::uint32_t *keys, *tokens;
  ErrorFlag error_flag;

  TURNOUT_DEVICE void operator()(Index token) const {
    const Index id = ids[token];
    const bool exists = id >= 0 && id < vocabulary;
    if (!exists) error_flag.raise(ErrorFlag::kRow, id);
    keys[token] = static_cast<std::uint32_t>(exists && id != frozen_id ? id : vocabulary);
    tokens[token] = static_cast<std::uint32_t>(token);
  }
};

/// Tokens sorted by id, and cut into chunks. The run of a frequent id spans many chunks, which are
/// summed side by side, so no thread adds more than kChunk + count / kChunk rows.
struct TokensById {
  static constexpr Index kChunk = 64;

  const std::uint32_t *keys, *tokens;
  Index count, vocabulary;
  Rows d_out;
  Rows carried;  // [chunks, hidden]: each chunk's part of the run that began before it

  TURNOUT_DEVICE bool continues_run(Index at) const { return at > 0 && keys[at - 1] == keys[at]; }

  /// Sums d_out from sorted position `first` to the end of its run or its chunk.
  TURNOUT_DEVICE Pack sum_from(Index first, Index column) const {
    Pack sum = d_out.load(tokens[first], column);
    for (Index at = first + 1; at % kChunk != 0 && at < count && keys[at] == keys[first]; ++at) {
      sum = packs::plus(sum, d_out.load(tokens[at], column));
    }
    return sum;
  }
};

struct SumCarriedTokens {
  TokensById sorted;

  /// The first chunk carries nothing, so row 0 is the second.
  TURNOUT_DEVICE void operator()(Index row, int cell) const {
    const Index first = (row + 1) * TokensById::kChunk, column = Index{cell} * kPackElements;
    if (!sorted.continues_run(first) || sorted.keys[first] >= sorted.vocabulary) return;
    sorted.carried.store(row + 1, column, sorted.sum_from(first, column));
  }
};

/// The first token of each run adds the whole run to its id's row.
struct AddTokenRuns {
  TokensById sorted;
  Rows d_table;

  TURNOUT_DEVICE void operator()(Index first, int cell) const {
    constexpr Index kChunk = TokensById::kChunk;
    const Index id = sorted.keys[first], column = Index{cell} * kPackElements;
    if (sorted.continues_run(first) || id >= sorted.vocabulary) return;
    Pack sum = sorted.sum_from(first, column);
    for (Index chunk = first / kChunk + 1;
         chunk * kChunk < sorted.count && sorted.keys[chunk * kChunk] == id; ++chunk) {
      sum = packs::plus(sum, sorted.carried.load(chunk, column));
    }
    d_table.write(id, column, sum, true);
  }
};

}  // namespace turnout::cuda
