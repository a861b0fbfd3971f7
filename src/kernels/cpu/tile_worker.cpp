#include "kernels/cpu/tile_worker.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <optional>

#include "kernels/cpu/views.h"

namespace turnout::cpu {
namespace {

constexpr Index kBlockWords = 256;            // Depth that is packed at once.
constexpr Index kLeftRows = 16 * kStripRows;  // Rows that are transposed at once.

// The next right side is prefetched during these. Any sooner, it could be evicted again.
constexpr Index kClosingStrips = 16;

// Where the three buffers lie in a worker's scratch.
struct ScratchLayout {
  explicit ScratchLayout(const MicroKernel& kernel)
      : right(kernel.left_words(kLeftRows, kBlockWords * kernel.depth_per_word)),
        sums(right + kernel.right_words(kMostBlockColumns, kBlockWords * kernel.depth_per_word)),
        end(sums + kMostTaskRows * (kMostBlockColumns + kMostLanes)) {}

  Index right, sums, end;
};

// Part of an operand, to be prefetched in equal shares.
class Shares {
 public:
  Shares() = default;
  Shares(const Operand& operand, Index outer, Index depth, Index shares)
      : left_(operand.runs(outer, depth)),
        each_(shares == 1 ? left_.count : ceil_div(left_.count, shares)) {}

  Lookahead::Runs next() {
    Lookahead::Runs share = left_;
    share.count = std::min(each_, left_.count);
    left_.skip(share.count);
    return share;
  }

 private:
  Lookahead::Runs left_{};
  Index each_ = 0;
};

// Works through tasks a block of depth at a time. During each block it prefetches the next one,
// which may belong to its next task.
class TileWorker {
 public:
  TileWorker(TileJob& job, float* scratch)
      : job_(job), kernel_(job.kernel), scratch_(scratch), layout_(kernel_) {}

  void run(Index first_task) {
    for (std::optional<Block> block = start(first_task); block;) {
      // Near the end, a task that is claimed early might keep another worker idle.
      const bool claims_early = job_.next_task + job_.workers <= std::ssize(job_.tasks);
      const bool is_known = !block->is_last || claims_early;
      const std::optional<Block> next = is_known ? after(*block) : std::nullopt;
      multiply(*block, next ? &*next : nullptr);
      block = is_known ? next : after(*block);
    }
    if (job_.streams) hwy::FlushStream();
  }

 private:
  struct Block {
    const TileTask* task;
    const Term* whole;
    Index done;  // Of the whole term's depth.
    Term term;   // With its origin at the block's.
    bool is_first, is_last;

    // Lines along the depth are packed, if at all, a strip at a time.
    Index chunk_rows() const { return term.left.lines_run_along_depth ? kStripRows : kLeftRows; }
  };

  Block block_at(const TileTask& task, const Term& whole, Index done) const {
    const GroupProduct& group = job_.groups[task.group];
    const Index depth = std::min(block_depth(kernel_, whole.depth), whole.depth - done);
    const bool is_base = &whole == &group.base;
    return {&task,
            &whole,
            done,
            {whole.left.from(task.row, done), whole.right.from(task.column, done), depth},
            is_base && done == 0,
            done + depth == whole.depth && (!is_base || group.extra.depth == 0)};
  }

  std::optional<Block> start(Index number) const {
    if (number >= std::ssize(job_.tasks)) return std::nullopt;
    const TileTask& task = job_.tasks[number];
    return block_at(task, job_.groups[task.group].base, 0);
  }

  std::optional<Block> after(const Block& block) {
    if (block.is_last) return start(job_.next_task++);
    const Index done = block.done + block.term.depth;
    return done < block.whole->depth
               ? block_at(*block.task, *block.whole, done)
               : block_at(*block.task, job_.groups[block.task->group].extra, 0);
  }

  Operand side_of(const Block& block, Index side) const {
    return block.term.right.from(side * job_.columns, 0);
  }

  Index output_row(const TileTask& task) const {
    return job_.groups[task.group].first_row + task.row;
  }

  Operand output_of(const TileTask& task) const {
    return operand_of(job_.out, job_.out.rank() == 3 ? task.group : 0)
        .from(output_row(task), task.column);
  }

  // The rows of the left side that will be packed after those before `row`.
  static Shares left_after(const Block& block, Index row, const Block* next, Index strips) {
    const bool goes_on = row < block.task->rows;
    if (!goes_on && next == nullptr) return {};
    const Block& owner = goes_on ? block : *next;
    const Index first = goes_on ? row : 0;
    return {owner.term.left.from(first, 0), std::min(owner.chunk_rows(), owner.task->rows - first),
            owner.term.depth, strips};
  }

  void prefetch_output(const Block& block, Index row) {
    if (!block.is_last || job_.streams) return;
    const TileTask& task = *block.task;
    const Index rows = std::min(kStripRows, task.rows - row);
    if (job_.epilogue == nullptr)
      return ahead_.add(output_of(task).from(row, 0).runs(rows, task.columns));
    for (const Operand& matrix : job_.epilogue->touched) {
      ahead_.add(matrix.from(output_row(task) + row, task.column).runs(rows, task.columns));
    }
  }

  void multiply(const Block& block, const Block* next) {
    const TileTask& task = *block.task;
    const Index sides = job_.sides, depth = block.term.depth, words = kernel_.words(depth);
    const Index width = task.side_stride * (sides - 1) + task.columns;
    const Index sum_stride = round_up(width, kMostLanes) + kMostLanes;
    // With one block of depth, each strip is finished at once and the next can reuse its sums.
    const Index kept_stride = block.is_first && block.is_last ? 0 : sum_stride;
    const auto sums_at = [&](Index row) { return scratch_ + layout_.sums + row * kept_stride; };

    PackedRight right{};
    std::array<Shares, 2> next_right;
    for (Index side = sides - 1; side >= 0; --side) {
      Word* panels = scratch_ + layout_.right + side * kernel_.right_words(task.columns, depth);
      right = kernel_.pack_right(side_of(block, side), task.columns, depth, panels);
      if (next == nullptr) continue;
      next_right[side] = {side_of(*next, side), next->task->columns, next->term.depth,
                          std::clamp<Index>(task.rows / kStripRows, 1, kClosingStrips)};
    }

    const bool delivers = block.is_last && job_.epilogue == nullptr;
    const Operand out = delivers ? output_of(task) : Operand{};
    for (Index first = 0; first < task.rows; first += block.chunk_rows()) {
      const Index last = std::min(first + block.chunk_rows(), task.rows);
      const PackedLeft left =
          kernel_.pack_left(block.term.left.from(first, 0), last - first, depth, scratch_);
      Shares next_left = left_after(block, last, next, ceil_div(last - first, kStripRows));
      for (Index at = first; at < last; at += kStripRows) {
        const Tile sums{sums_at(at), sum_stride, std::min(kStripRows, last - at), width};
        ahead_.clear();
        if (kept_stride > 0)
          ahead_.add(Operand{sums.data, sum_stride, true}.runs(sums.rows, width));
        ahead_.add(next_left.next());
        if (at + kStripRows < task.rows) {
          prefetch_output(block, at + kStripRows);
        } else if (next != nullptr) {
          prefetch_output(*next, 0);
        }
        if (task.rows - at < (kClosingStrips + 1) * kStripRows) {
          for (Shares& side : next_right) ahead_.add(side.next());
        }

        const Delivery delivery{out.line(at), out.line_stride, job_.accumulates, job_.streams};
        kernel_.multiply_ahead(left.from(at - first), right, words, sums, !block.is_first, ahead_,
                               delivers ? &delivery : nullptr);
        if (!block.is_last || delivers) continue;
        for (Index i = 0; i < sums.rows; ++i) {
          job_.epilogue->finish(task, output_row(task) + at + i, sums.row(i));
        }
      }
    }
  }

  TileJob& job_;
  const MicroKernel& kernel_;
  float* scratch_;
  ScratchLayout layout_;
  Lookahead ahead_;
};

}  // namespace

Index block_depth(const MicroKernel& kernel, Index depth) {
  return even_piece(depth, kBlockWords * kernel.depth_per_word, kMostLanes * kernel.depth_per_word);
}

Index tile_scratch_floats(const MicroKernel& kernel) { return ScratchLayout(kernel).end; }

void work_on_tiles(TileJob& job, Index first_task, float* scratch) {
  TileWorker(job, scratch).run(first_task);
}

}  // namespace turnout::cpu
