#include "backend/cpu/gemm/tile_worker.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <optional>

#include "backend/cpu/views.h"

namespace turnout::cpu {
namespace {

constexpr Index kBlockWords = 256;  // The depth, in words, that is packed at once.
constexpr Index kLeftRows = 96;     // Rows that are transposed at once: whole strips of any kernel.

// The next block of the right operand is prefetched during a block's last so many strips. Any
// sooner, it could be evicted again.
constexpr Index kClosingStrips = 16;

// The offsets in a worker's scratch. The packed left operand is at 0.
struct ScratchLayout {
  ScratchLayout(const MicroKernel& kernel, Index extra_depth)
      : right(kernel.left_words(kLeftRows, kBlockWords * kernel.depth_per_word)),
        sums(right + kernel.right_words(kMostBlockColumns, kBlockWords * kernel.depth_per_word)),
        extra_left(sums + kMostTileRows * (kMostBlockColumns + kMostLanes)),
        extra_right(extra_left + kernel.left_words(kernel.strip_rows, extra_depth)),
        dequantized(extra_right + kernel.right_words(kMostBlockColumns, extra_depth)) {}

  Index right, sums, extra_left, extra_right, dequantized;
};

// Memory that is prefetched in instalments, one for each strip.
struct Shares {
  Prefetcher::Runs left{};
  Index each = 0;

  static Shares of_size(const Prefetcher::Runs& runs, Index size) { return {runs, size}; }
  static Shares evenly(const Prefetcher::Runs& runs, Index shares) {
    return {runs, shares == 1 ? runs.count : ceil_div(runs.count, shares)};
  }

  Prefetcher::Runs next() {
    const Prefetcher::Runs share{left.start, left.picks, left.stride, left.bytes,
                                 std::min(each, left.count)};
    left.skip(share.count);
    return share;
  }
};

// Works through tiles a block of depth at a time. During each block it prefetches the next one,
// which may belong to its next tile. An adapter's term goes with the first block, a strip at a
// time: as a block of its own it would be over too soon to prefetch anything.
class TileWorker {
 public:
  TileWorker(const TileJob& job, float* scratch)
      : job_(job),
        kernel_(job.kernel),
        strip_rows_(kernel_.strip_rows),
        scratch_(scratch),
        layout_(kernel_, job.extra_depth) {}

  void run(FunctionRef<std::optional<OutputTile>()> take_tile) {
    const auto start_tile = [&] {
      const std::optional<OutputTile> tile = take_tile();
      return tile ? std::optional(block_at(*tile, 0)) : std::nullopt;
    };
    std::optional<Block> block = start_tile();
    if (block) expect_outputs(&*block);
    while (block) {
      const std::optional<Block> next =
          block->is_last ? start_tile() : block_at(block->tile, block->done + block->term.depth);
      multiply(*block, next ? &*next : nullptr);
      block = next;
    }
    if (job_.is_non_temporal) hwy::FlushStream();
  }

 private:
  struct Block {
    OutputTile tile;
    Index done;  // The depth of the base term that earlier blocks have covered.
    Term term;   // The part of it that this block covers.
    bool is_first, is_last;
  };

  // How many rows of the left operand are packed at once: one strip, unless they must be
  // transposed.
  Index chunk_rows(const Block& block) const {
    return block.term.left.lines_run_along_depth ? strip_rows_ : kLeftRows;
  }

  Block block_at(const OutputTile& tile, Index done) const {
    const Term& whole = job_.groups[tile.group].base;
    const Index depth = std::min(block_depth(kernel_, whole.depth), whole.depth - done);
    const Operand left = whole.left.from(tile.row, done);
    return {tile, done,
            whole.quantized ? Term{left, {}, depth, whole.quantized.from(tile.column, done)}
                            : Term{left, whole.right.from(tile.column, done), depth},
            done == 0, done + depth == whole.depth};
  }

  // The block's part of the right operand, ready for packing.
  Operand side_of(const Block& block, Index side) const {
    const Term& term = block.term;
    if (!term.quantized) return term.right.from(side * job_.columns, 0);
    return term.quantized.from(side * job_.columns, 0)
        .dequantize(job_.simd, block.tile.columns, term.depth, scratch_ + layout_.dequantized);
  }

  // The memory that `side_of` will read.
  std::array<Prefetcher::Runs, 2> source_of(const Block* block, Index side) const {
    if (block == nullptr) return {};
    const Term& term = block->term;
    const Index first = side * job_.columns, columns = block->tile.columns;
    if (term.quantized) return term.quantized.from(first, 0).runs(columns, term.depth);
    return {term.right.from(first, 0).runs(columns, term.depth)};
  }

  Index output_row(const OutputTile& tile) const {
    return job_.groups[tile.group].first_row + tile.row;
  }

  Operand output_of(const OutputTile& tile) const {
    return operand_of(job_.out, job_.out.ndim() == 3 ? tile.group : 0)
        .from(output_row(tile), tile.column);
  }

  // The rows of the left operand that will be packed next, once those before `row` are done.
  Shares left_after(const Block& block, Index row, const Block* next, Index strips) const {
    const bool goes_on = row < block.tile.rows;
    if (!goes_on && next == nullptr) return {};
    const Block& owner = goes_on ? block : *next;
    const Index first = goes_on ? row : 0;
    const Index rows = std::min(chunk_rows(owner), owner.tile.rows - first);
    return Shares::evenly(owner.term.left.from(first, 0).runs(rows, owner.term.depth), strips);
  }

  // Lists for prefetching the output that a block will write, or that its epilogue will touch.
  void expect_outputs(const Block* block) {
    outputs_.clear();
    if (block == nullptr || !block->is_last || job_.is_non_temporal) return;
    const OutputTile& tile = block->tile;
    const auto add = [&](const Operand& matrix) {
      outputs_.push_back(Shares::of_size(matrix.runs(tile.rows, tile.columns), strip_rows_));
    };
    if (job_.epilogue == nullptr) return add(output_of(tile));
    for (const Operand& matrix : job_.epilogue->touched)
      add(matrix.from(output_row(tile), tile.column));
  }

  // Queues what the strip at `row` prefetches for the work after it.
  void look_past(const Block& block, Index row, const Block* next) {
    const Index rows_left = block.tile.rows - row;
    ahead_.add(next_left_.next());
    if (rows_left <= strip_rows_) expect_outputs(next);
    for (Shares& output : outputs_) ahead_.add(output.next());
    if (rows_left >= (kClosingStrips + 1) * strip_rows_) return;
    for (Shares& source : next_right_) ahead_.add(source.next());
  }

  PackedRight pack_right(const Block& block, const Block* next) {
    const Index columns = block.tile.columns, depth = block.term.depth;
    const Index strips = std::clamp<Index>(block.tile.rows / strip_rows_, 1, kClosingStrips);
    PackedRight right{};
    for (Index side = job_.sides - 1; side >= 0; --side) {
      Word* panels = scratch_ + layout_.right + side * kernel_.right_words(columns, depth);
      right = kernel_.pack_right(side_of(block, side), columns, depth, panels);
      for (Index i = 2 * side; const Prefetcher::Runs& runs : source_of(next, side))
        next_right_[i++] = Shares::evenly(runs, strips);
    }
    return right;
  }

  PackedRight pack_extra(const OutputTile& tile, const Term& extra) const {
    PackedRight right{};
    for (Index side = job_.sides - 1; side >= 0; --side) {
      right = kernel_.pack_right(
          extra.right.from(side * job_.columns + tile.column, 0), tile.columns, extra.depth,
          scratch_ + layout_.extra_right + side * kernel_.right_words(tile.columns, extra.depth));
    }
    return right;
  }

  // sums = the adapter's term, for the strip at `row` of the group.
  void multiply_extra(const Term& extra, Index row, const PackedRight& right,
                      const Tile& sums) const {
    const PackedLeft left = kernel_.pack_left(extra.left.from(row, 0), sums.rows, extra.depth,
                                              scratch_ + layout_.extra_left);
    kernel_.multiply(left, right, kernel_.words(extra.depth), sums, false);
  }

  void multiply(const Block& block, const Block* next) {
    const OutputTile& tile = block.tile;
    const Index depth = block.term.depth, words = kernel_.words(depth);
    const Index width = tile.side_stride * (job_.sides - 1) + tile.columns;
    const Index sum_stride = round_up(width, kMostLanes) + kMostLanes;
    // With one block of depth, each strip is finished at once and the next can reuse its sums.
    const Index kept_stride = block.is_first && block.is_last ? 0 : sum_stride;
    float* all_sums = scratch_ + layout_.sums;
    Shares kept_sums = Shares::of_size(
        Operand{all_sums, sum_stride}.runs(kept_stride > 0 ? tile.rows : 0, width), strip_rows_);
    const bool delivers = block.is_last && job_.epilogue == nullptr;
    const Operand out = delivers ? output_of(tile) : Operand{};
    const Term& extra = job_.groups[tile.group].extra;
    const bool has_extra = block.is_first && extra.depth > 0;
    const PackedRight extra_right = has_extra ? pack_extra(tile, extra) : PackedRight{};
    const PackedRight right = pack_right(block, next);

    for (Index first = 0; first < tile.rows; first += chunk_rows(block)) {
      const Index last = std::min(first + chunk_rows(block), tile.rows);
      const PackedLeft left =
          kernel_.pack_left(block.term.left.from(first, 0), last - first, depth, scratch_);
      next_left_ = left_after(block, last, next, ceil_div(last - first, strip_rows_));
      for (Index at = first; at < last; at += strip_rows_) {
        ahead_.clear();
        ahead_.add(kept_sums.next());
        look_past(block, at, next);
        const Tile sums{all_sums + at * kept_stride, sum_stride, std::min(strip_rows_, last - at),
                        width};
        const Delivery delivery{delivers ? out.line(at) : nullptr, out.line_stride,
                                job_.accumulates, job_.is_non_temporal};
        if (has_extra) multiply_extra(extra, tile.row + at, extra_right, sums);
        kernel_.multiply_ahead(left.from(at - first), right, words, sums,
                               has_extra || !block.is_first, ahead_,
                               delivers ? &delivery : nullptr);
        for (Index i = 0; block.is_last && !delivers && i < sums.rows; ++i) {
          job_.epilogue->finish(tile, output_row(tile) + at + i, sums.row(i));
        }
      }
    }
  }

  const TileJob& job_;
  const MicroKernel& kernel_;
  Index strip_rows_;
  float* scratch_;
  ScratchLayout layout_;
  Prefetcher ahead_;
  Shares next_left_;
  std::array<Shares, 4> next_right_;  // For each side, its values or codes, and its scales.
  std::vector<Shares> outputs_;
};

}  // namespace

Index block_depth(const MicroKernel& kernel, Index depth) {
  return even_piece(depth, kBlockWords * kernel.depth_per_word, kMostLanes * kernel.depth_per_word);
}

Index tile_scratch_floats(const MicroKernel& kernel, Index extra_depth, bool dequantizes) {
  const Index most_side = std::max(kMostBlockColumns, kBlockWords * kernel.depth_per_word);
  return ScratchLayout(kernel, extra_depth).dequantized +
         (dequantizes ? QuantizedOperand::scratch_floats(most_side) : 0);
}

void work_on_tiles(const TileJob& job, FunctionRef<std::optional<OutputTile>()> take_tile,
                   float* scratch) {
  TileWorker(job, scratch).run(take_tile);
}

}  // namespace turnout::cpu
