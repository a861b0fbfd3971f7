#include "kernels/cpu/tiles.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/parallel.h"

namespace turnout::cpu {
namespace {

constexpr Index kBlockWords = 256;            // Depth that is packed at once.
constexpr Index kLeftRows = 16 * kStripRows;  // Rows that are packed at once.
constexpr Index kMostRows = 8 * kLeftRows;    // In a task; each task packs its right side anew.
constexpr Index kEnoughRows = 2 * kLeftRows;  // To make that packing cheap.
constexpr Index kTasksPerThread = 4;          // So that the last one to finish is a small part.

// Where the three buffers lie in a worker's scratch.
struct ScratchLayout {
  explicit ScratchLayout(const MicroKernel& kernel)
      : right(kernel.left_words(kLeftRows, kBlockWords * kernel.depth_per_word)),
        sums(right + kernel.right_words(kernel.block_columns, kBlockWords * kernel.depth_per_word)),
        end(sums + kMostRows * (kernel.block_columns + kMostLanes)) {}

  Index right, sums, end;
};

Index rows_per_task(Index rows, double row_cost, double total_cost, int threads) {
  const double rows_per_thread = total_cost / threads / row_cost;
  const double wanted = std::max(rows_per_thread / kTasksPerThread,
                                 std::min<double>(rows_per_thread + 1, kEnoughRows));
  const auto most = static_cast<Index>(std::clamp<double>(wanted, 2 * kStripRows, kMostRows));
  return even_piece(rows, threads == 1 ? kMostRows : most, kStripRows);
}

}  // namespace

void TileTask::multiply(std::span<const Term> terms, Epilogue epilogue) const {
  const Index unit = kernel_->depth_per_word;
  for (const Term& term : terms) {
    const Index block_depth = even_piece(term.depth, kBlockWords * unit, kMostLanes * unit);
    for (Index done = 0; done < term.depth || done == 0; done += block_depth) {
      const Index length = std::min(block_depth, term.depth - done);
      multiply_block({term.left.from(row, done), term.right.from(column, done), length},
                     &term == &terms.front() && done == 0,
                     &term == &terms.back() && done + length == term.depth, epilogue);
    }
  }
}

void TileTask::multiply_block(const Term& block, bool is_first, bool is_last,
                              Epilogue epilogue) const {
  const ScratchLayout layout(*kernel_);
  const Index width = side_stride() * (sides_ - 1) + columns;
  const Index sum_stride = round_up(width, kMostLanes) + kMostLanes;
  // With one block of depth, each strip is finished at once and the next can reuse its sums.
  const Index kept_stride = is_first && is_last ? 0 : sum_stride;

  PackedRight right{};
  for (Index side = sides_ - 1; side >= 0; --side) {
    Word* panels = scratch_ + layout.right + side * kernel_->right_words(columns, block.depth);
    right = kernel_->pack_right(block.right.from(side * side_columns_, 0), columns, block.depth,
                                panels);
  }
  for (Index first = 0; first < rows; first += kLeftRows) {
    const Index last = std::min(first + kLeftRows, rows);
    const PackedLeft left =
        kernel_->pack_left(block.left.from(first, 0), last - first, block.depth, scratch_);
    for (Index at = first; at < last; at += kStripRows) {
      PackedLeft strip = left;
      strip.data += (at - first) / kStripRows * left.strip_stride;
      const Tile sums{scratch_ + layout.sums + at * kept_stride, sum_stride,
                      std::min(kStripRows, last - at), width};
      kernel_->multiply(strip, right, kernel_->words(block.depth), sums, !is_first);
      if (is_last) epilogue(row + at, sums);
    }
  }
}

void TileTask::multiply_into(const Operand& left, const Operand& right, Row out, Index out_stride,
                             Write write) const {
  if (depth == 0 && write == Write::accumulate) return;
  const Term term{left, right, depth};
  multiply({&term, 1}, [&](Index first, const Tile& sums) {
    for (Index i = 0; i < sums.rows; ++i) {
      simd_->scale(sums.row(i), 1, out + ((first + i) * out_stride + column), columns,
                   write == Write::accumulate);
    }
  });
}

TiledProduct::TiledProduct(Context& context, bool all_bf16, Index columns, Index sides)
    : context_(context),
      kernel_(context.simd().micro_kernel(all_bf16)),
      columns_(columns),
      sides_(sides),
      block_columns_(even_piece(columns, kernel_.block_columns / sides, kernel_.panel_columns)) {}

void TiledProduct::run(Index groups, FunctionRef<GroupExtent(Index)> extent_of,
                       FunctionRef<void(const TileTask&)> body) const {
  const Arena::Scope scope(context_.workspace());
  const Tensor scratch = worker_scratch(context_, "packed tiles", ScratchLayout(kernel_).end);
  if (context_.device() == Device::none) return;

  double total_cost = 0;
  for (Index group = 0; group < groups; ++group) {
    const auto [rows, depth] = extent_of(group);
    total_cost += static_cast<double>(rows * column_blocks()) * static_cast<double>(depth + 1);
  }

  std::vector<TileTask> tasks;
  TileTask task;
  task.simd_ = &context_.simd();
  task.kernel_ = &kernel_;
  task.sides_ = sides_;
  task.side_columns_ = columns_;
  for (task.group = 0; task.group < groups; ++task.group) {
    const auto [rows, depth] = extent_of(task.group);
    const Index step =
        rows_per_task(rows, static_cast<double>(depth + 1), total_cost, context_.threads());
    task.depth = depth;
    for (task.row = 0; task.row < rows; task.row += step) {
      task.rows = std::min(step, rows - task.row);
      for (task.column = 0; task.column < columns_; task.column += block_columns_) {
        task.columns = std::min(block_columns_, columns_ - task.column);
        tasks.push_back(task);
      }
    }
  }
  // The costliest first leaves the small ones to even out the end.
  std::ranges::stable_sort(tasks, std::greater{},
                           [](const TileTask& t) { return t.rows * t.columns * t.depth; });

  parallel_for(context_, std::ssize(tasks), [&](Index index, int worker) {
    TileTask mine = tasks[index];
    mine.scratch_ = scratch.row<float>(worker);
    body(mine);
  });
}

}  // namespace turnout::cpu
