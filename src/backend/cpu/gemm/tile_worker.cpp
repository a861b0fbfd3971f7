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
  explicit ScratchLayout(const MicroKernel& kernel)
      : right(kernel.left_words(kLeftRows, kBlockWords * kernel.depth_per_word)),
        sums(right + kernel.right_words(kMostBlockColumns, kBlockWords * kernel.depth_per_word)),
        dequantized(sums + kMostTileRows * (kMostBlockColumns + kMostLanes)) {}

  Index right, sums, dequantized;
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
// which may belong to its next tile.
class TileWorker {
 public:
  TileWorker(const TileJob& job, TaskQueue& queue, float* scratch)
      : job_(job),
        queue_(queue),
        kernel_(job.kernel),
        strip_rows_(kernel_.strip_rows),
        scratch_(scratch),
        layout_(kernel_) {}

  void run() {
    std::optional<Block> block = start_span(queue_.first());
    if (block) expect_outputs(&*block);
    while (block) {
      const bool is_known = !ends_span(*block) || queue_.has_plenty();
      const std::optional<Block> next = is_known ? after(*block) : std::nullopt;
      multiply(*block, next ? &*next : nullptr);
      block = is_known ? next : after(*block);
      if (!is_known && block) expect_outputs(&*block);
    }
    if (job_.is_non_temporal) hwy::FlushStream();
  }

 private:
  struct Block {
    const OutputTile* tile;
    const Term* whole;
    Index done;  // The depth of `whole` that earlier blocks have covered.
    Term term;   // The part of `whole` that this block covers.
    bool is_first, is_last;
  };

  // How many rows of the left operand are packed at once: one strip, unless they must be
  // transposed.
  Index chunk_rows(const Block& block) const {
    return block.term.left.lines_run_along_depth ? strip_rows_ : kLeftRows;
  }

  Block block_at(const OutputTile& tile, const Term& whole, Index done) const {
    const GemmProblem& group = job_.groups[tile.group];
    const Index depth = std::min(block_depth(kernel_, whole.depth), whole.depth - done);
    const bool is_base = &whole == &group.base;
    const Operand left = whole.left.from(tile.row, done);
    return {&tile,
            &whole,
            done,
            whole.quantized ? Term{left, {}, depth, whole.quantized.from(tile.column, done)}
                            : Term{left, whole.right.from(tile.column, done), depth},
            is_base && done == 0,
            done + depth == whole.depth && (!is_base || group.extra.depth == 0)};
  }

  Block start(const OutputTile& tile) const {
    return block_at(tile, job_.groups[tile.group].base, 0);
  }

  std::optional<Block> start_span(Index span) {
    if (span < 0) return std::nullopt;
    last_in_span_ = &job_.tiles[job_.span_starts[span + 1] - 1];
    return start(job_.tiles[job_.span_starts[span]]);
  }

  bool ends_span(const Block& block) const { return block.is_last && block.tile == last_in_span_; }

  std::optional<Block> after(const Block& block) {
    if (ends_span(block)) return start_span(queue_.claim());
    if (block.is_last) return start(block.tile[1]);
    const Index done = block.done + block.term.depth;
    return done < block.whole->depth
               ? block_at(*block.tile, *block.whole, done)
               : block_at(*block.tile, job_.groups[block.tile->group].extra, 0);
  }

  // The block's part of the right operand, ready for packing.
  Operand side_of(const Block& block, Index side) const {
    const Term& term = block.term;
    if (!term.quantized) return term.right.from(side * job_.columns, 0);
    return term.quantized.from(side * job_.columns, 0)
        .dequantize(job_.simd, block.tile->columns, term.depth, scratch_ + layout_.dequantized);
  }

  // The memory that `side_of` will read.
  std::array<Prefetcher::Runs, 2> source_of(const Block* block, Index side) const {
    if (block == nullptr) return {};
    const Term& term = block->term;
    const Index first = side * job_.columns, columns = block->tile->columns;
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
    const bool goes_on = row < block.tile->rows;
    if (!goes_on && next == nullptr) return {};
    const Block& owner = goes_on ? block : *next;
    const Index first = goes_on ? row : 0;
    const Index rows = std::min(chunk_rows(owner), owner.tile->rows - first);
    return Shares::evenly(owner.term.left.from(first, 0).runs(rows, owner.term.depth), strips);
  }

  // Lists for prefetching the output that a block will write, or that its epilogue will touch.
  void expect_outputs(const Block* block) {
    outputs_.clear();
    if (block == nullptr || !block->is_last || job_.is_non_temporal) return;
    const OutputTile& tile = *block->tile;
    const auto add = [&](const Operand& matrix) {
      outputs_.push_back(Shares::of_size(matrix.runs(tile.rows, tile.columns), strip_rows_));
    };
    if (job_.epilogue == nullptr) return add(output_of(tile));
    for (const Operand& matrix : job_.epilogue->touched)
      add(matrix.from(output_row(tile), tile.column));
  }

  // Queues what the strip at `row` prefetches for the work after it.
  void look_past(const Block& block, Index row, const Block* next) {
    const Index rows_left = block.tile->rows - row;
    ahead_.add(next_left_.next());
    if (rows_left <= strip_rows_) expect_outputs(next);
    for (Shares& output : outputs_) ahead_.add(output.next());
    if (rows_left >= (kClosingStrips + 1) * strip_rows_) return;
    for (Shares& source : next_right_) ahead_.add(source.next());
  }

  PackedRight pack_right(const Block& block, const Block* next) {
    const Index columns = block.tile->columns, depth = block.term.depth;
    const Index strips = std::clamp<Index>(block.tile->rows / strip_rows_, 1, kClosingStrips);
    PackedRight right{};
    for (Index side = job_.sides - 1; side >= 0; --side) {
      Word* panels = scratch_ + layout_.right + side * kernel_.right_words(columns, depth);
      right = kernel_.pack_right(side_of(block, side), columns, depth, panels);
      for (Index i = 2 * side; const Prefetcher::Runs& runs : source_of(next, side))
        next_right_[i++] = Shares::evenly(runs, strips);
    }
    return right;
  }

  void multiply(const Block& block, const Block* next) {
    const OutputTile& tile = *block.tile;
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
        kernel_.multiply_ahead(left.from(at - first), right, words, sums, !block.is_first, ahead_,
                               delivers ? &delivery : nullptr);
        for (Index i = 0; block.is_last && !delivers && i < sums.rows; ++i) {
          job_.epilogue->finish(tile, output_row(tile) + at + i, sums.row(i));
        }
      }
    }
  }

  const TileJob& job_;
  TaskQueue& queue_;
  const MicroKernel& kernel_;
  Index strip_rows_;
  float* scratch_;
  ScratchLayout layout_;
  const OutputTile* last_in_span_ = nullptr;
  Prefetcher ahead_;
  Shares next_left_;
  std::array<Shares, 4> next_right_;  // For each side, its values or codes, and its scales.
  std::vector<Shares> outputs_;
};

}  // namespace

Index block_depth(const MicroKernel& kernel, Index depth) {
  return even_piece(depth, kBlockWords * kernel.depth_per_word, kMostLanes * kernel.depth_per_word);
}

Index tile_scratch_floats(const MicroKernel& kernel, bool dequantizes) {
  const Index most_side = std::max(kMostBlockColumns, kBlockWords * kernel.depth_per_word);
  return ScratchLayout(kernel).dequantized +
         (dequantizes ? QuantizedOperand::scratch_floats(most_side) : 0);
}

void work_on_tiles(const TileJob& job, TaskQueue& queue, float* scratch) {
  TileWorker(job, queue, scratch).run();
}

}  // namespace turnout::cpu
