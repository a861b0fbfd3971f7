#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/simd/prefetcher.h"
#include "core/dtype.h"
#include "ops/activation.h"
#include "ops/adamw_factors.h"
#include "ops/pointwise.h"
#include "ops/quant_format.h"

// The contract between the CPU kernels and an instruction set. Blocking, threading and fusion are
// written once, above the Simd table. The table holds single-threaded loops, which are written once
// with Highway, compiled for each target, and chosen at run time.
//
// To add an instruction set:
//   1. If Highway has the target, and its vectors have a fixed size, enable and name it in
//      targets.cpp. The same loops are then compiled for it.
//   2. If it has a matrix instruction, write a MicroKernel for it, as amx-inl.h and
//      amx_pack-inl.h do.
//   3. List its table in `runnable_simd`. `turnout info`, TURNOUT_KERNEL and every kernel test
//      then take it up.
//   4. Run the tests and `turnout bench` on a processor that has it, because the tests skip what
//      the processor cannot run. Do that also after changing code that the AMX kernel shares.

namespace turnout::cpu {

/// Contiguous f32 or bf16 elements.
struct Row {
  Row(void* start, DType dtype) : data(start), is_bf16(dtype == DType::bf16) {}
  Row(float* start) : data(start), is_bf16(false) {}

  Row operator+(Index elements) const {
    Row moved = *this;
    moved.data = static_cast<char*>(data) + elements * (is_bf16 ? 2 : 4);
    return moved;
  }

  void* data;
  bool is_bf16;
};

/// One operand of a GEMM, indexed by (outer, depth). Outer is the output's row for the left operand
/// and its column for the right, and depth is K. Memory holds it as lines, each contiguous along
/// one of the two.
struct Operand {
  Row start = nullptr;
  Index line_stride = 0;
  bool lines_run_along_depth = true;
  const Index* line_picks = nullptr;  // If set, line i is the one stored at line_picks[i].

  Row line(Index i) const {
    return start + (line_picks != nullptr ? line_picks[i] : i) * line_stride;
  }

  /// The same operand with its origin moved.
  Operand from(Index outer, Index depth) const {
    const Index lines = lines_run_along_depth ? outer : depth;
    Operand moved = *this;
    moved.start = start + (lines_run_along_depth ? depth : outer);
    if (line_picks != nullptr) {
      moved.line_picks += lines;
    } else {
      moved.start = moved.start + lines * line_stride;
    }
    return moved;
  }

  Operand transposed() const { return {start, line_stride, !lines_run_along_depth, line_picks}; }

  /// The memory of its first `outer` × `depth` elements, for prefetching.
  Prefetcher::Runs runs(Index outer, Index depth) const {
    const Index size = start.is_bf16 ? 2 : 4;
    return {.start = std::bit_cast<std::uintptr_t>(start.data),
            .picks = line_picks,
            .stride = line_stride * size,
            .bytes = (lines_run_along_depth ? depth : outer) * size,
            .count = lines_run_along_depth ? outer : depth};
  }
};

/// A rectangle of a quantised matrix. Its first column starts a run of kQuantRun, and its last ends
/// one, or the row.
struct QuantizedBlock {
  QuantFormat format;
  const std::uint8_t* codes;  // The whole matrix's, as are the scales.
  const void* scales;
  Index code_stride, scale_stride;
  Index first_row, rows, first_column, columns;
};

/// Packed operands are made of 32-bit words. Where the processor has a bf16 dot product, a word is
/// two bf16 that are neighbours in depth; elsewhere it is one f32, and packing widens bf16. Both
/// are typed as float, and only ever moved as bits.
using Word = float;

/// The vector micro-kernels multiply the left operand in strips of this many rows (BLIS's MR),
/// whose words they broadcast.
constexpr Index kStripRows = 6;
/// No instruction set has more floats in a vector.
constexpr Index kMostLanes = 16;
/// No micro-kernel packs more columns at once.
constexpr Index kMostBlockColumns = 512;
/// A route weight's gradient is summed in pieces of this many columns, however tiles are cut.
constexpr Index kSummedColumns = 64;
/// `multiply_lines` takes this many lines of its right operand at once.
constexpr int kDotColumns = 4;
/// While decoding, quantised lines are multiplied in pieces of this depth.
constexpr Index kMostCodeDepth = 2048;

struct PackedLeft {
  const Word* data;
  Index strip_stride, row_stride, word_stride;
  const Index* row_picks = nullptr;  // If set, row i lies where row row_picks[i] would.
  Index zeros_after = 0;  // If not 0, rows have this many words, zero-padded to a whole step.

  /// The rows from `first` on, which must start a strip.
  PackedLeft from(Index first) const {
    PackedLeft moved = *this;
    if (row_picks != nullptr) {
      moved.row_picks += first;
    } else {
      moved.data = row(first, first % kStripRows);
    }
    return moved;
  }
  /// Row `i` of the strip that starts at row `first`.
  const Word* row(Index first, Index i) const {
    return row_picks != nullptr ? data + row_picks[first + i] * row_stride
                                : data + first / kStripRows * strip_stride + i * row_stride;
  }
};

/// The right operand is loaded as vectors, from panels that are `panel_columns` wide (BLIS's NR).
struct PackedRight {
  const Word* data;
  Index panel_stride, word_stride;
  Index zeros_after = 0;  // As in PackedLeft.
};

/// An f32 output whose rows have room for `columns` rounded up to kMostLanes. What lies in that
/// padding is overwritten.
struct Tile {
  float* data;
  Index stride, rows, columns;

  float* row(Index i) const { return data + i * stride; }
};

/// Attention takes kTileQueries queries at a time, in rows of kTileStride floats.
constexpr Index kTileQueries = 64, kTileStride = kTileQueries + kMostLanes;

/// A row of scores for each key, with room for an even number of rows. Query q sees key k if
/// 0 ≤ lead + q - k < window.
struct ScoreTile {
  float* scores;
  Index keys, queries, lead, window;
  float factor;  // Multiplies the scores.
};

/// Where finished sums go, in the output's own type.
struct Delivery {
  Row start;
  Index stride;
  bool accumulates;
  /// If set, stores bypass the caches. Each row of each panel must then be whole cache lines.
  bool is_non_temporal;
};

/// The functions that write and read the packed layouts. Two callers rely on those layouts:
/// attention/tiles.h knows the strides that the softmax writes, and a gated GEMM packs its gate and
/// up end to end and multiplies them as one right operand.
struct MicroKernel {
  Index depth_per_word;
  Index strip_rows, panel_columns;
  Index step_words;  // The words of depth that one instruction multiplies.

  /// `buffer` holds left_words(rows, depth). A source that is already words may stay in place.
  PackedLeft (*pack_left)(const Operand& source, Index rows, Index depth, Word* buffer);
  /// `buffer` holds right_words(columns, depth). The last vector's padding is initialised.
  PackedRight (*pack_right)(const Operand& source, Index columns, Index depth, Word* buffer);
  /// sums (+)= left · right. It may use fewer rows, columns or words than were packed. With a
  /// delivery, the result goes there and `sums` is left unspecified.
  void (*multiply_ahead)(const PackedLeft& left, const PackedRight& right, Index words,
                         const Tile& sums, bool accumulate, Prefetcher& ahead,
                         const Delivery* delivery);

  /// A step of the online softmax: raises each query's largest score, and rescales its total and
  /// its column of `sums` to match. The scores become probabilities, as words along the keys.
  void (*softmax_forward)(const ScoreTile& tile, float* largest, float* totals, const Tile& sums);
  /// The scores become probabilities P, and `d_probabilities` becomes dS = factor · P ∘ (dP -
  /// offset), both as words along the queries. Where words are pairs, `d_scores` also gets dS along
  /// the keys. A query's offset is <d_out, out>, FlashAttention's delta.
  void (*softmax_backward)(const ScoreTile& tile, float* d_probabilities, const float* log_sum_exp,
                           const float* offsets, Word* d_scores);

  /// `multiply_ahead` with nothing to prefetch and no delivery.
  void multiply(const PackedLeft& left, const PackedRight& right, Index words, const Tile& sums,
                bool accumulate) const {
    Prefetcher nothing;
    multiply_ahead(left, right, words, sums, accumulate, nothing, nullptr);
  }
  Index words(Index depth) const { return ceil_div(depth, depth_per_word); }
  Index padded_words(Index depth) const { return round_up(words(depth), step_words); }
  Index left_words(Index rows, Index depth) const {
    return (round_up(rows, kMostLanes) + kMostLanes) *
           round_up(padded_words(depth) + 1, kMostLanes);
  }
  Index right_words(Index columns, Index depth) const {
    return round_up(columns, panel_columns) * (padded_words(depth) + 1);
  }
};

/// One row's pre-activations, activations and gradients, all of one type. If the activation is not
/// gated, `up` and `d_up` are not used.
struct ActivationRow {
  bool is_bf16;
  float weight;  // The route's weight.
  void *gate, *up, *out;
  void *d_gate = nullptr, *d_up = nullptr;
};

/// The arguments of both passes of a pointwise function. Those that are absent are null.
struct PointwiseRows {
  Row input, factor, out, d_out, d_input, d_factor;
};

struct RotaryRow {
  float* weight;  // Null for no norm.
  float* cosines_then_sines;
  Index heads, head_dim;
  float epsilon;
};

struct AdamWRows {
  float *weight, *gradient, *mean, *square_mean;
  Row rounded;  // Skipped if null.
};

struct Simd {
  const char* name;
  MicroKernel floats;  // Takes f32 and bf16, widening as it packs.
  MicroKernel pairs;   // Takes only bf16.
  bool has_pair_instruction;

  const MicroKernel& micro_kernel(bool all_bf16) const {
    return all_bf16 && has_pair_instruction ? pairs : floats;
  }

  /// Row i of the block goes to line i of `out`, which has room for whole runs.
  void (*dequantize)(const QuantizedBlock& block, const Operand& out);

  /// sums (+)= left · rightᵀ, for operands whose lines run along the depth. Nothing is packed, and
  /// each sum is the same whatever the number of rows. It prefetches later lines of `right`.
  void (*multiply_lines)(const Operand& left, const Operand& right, Index depth, const Tile& sums,
                         bool accumulate);
  /// Optional. The bits of `dequantize` to bf16 and then `multiply_lines`, for one bf16 row and a
  /// block of whole runs, with no more than kMostCodeDepth columns.
  void (*multiply_codes)(const void* left, const QuantizedBlock& block, float* sums,
                         bool accumulate);
  /// sums [rows, width] += weights [rows, count] · lines [count, width], with no picks.
  void (*mix_lines)(const Tile& weights, const Operand& lines, const Tile& sums);

  /// out (+)= factor · input.
  void (*scale)(Row input, float factor, Row out, Index n, bool accumulate);
  /// out (+)= the picked lines, added in order in f32. A negative pick is none. Lines that `next`
  /// picks are prefetched.
  void (*sum_lines)(const Operand& lines, std::span<const Index> picks, std::span<const Index> next,
                    Row out, Index n, bool accumulate);
  float (*dot)(Row first, Row second, Index n);
  /// sums += first ∘ second.
  void (*add_products)(Row first, Row second, float* sums, Index n);
  /// out = (I + lower)⁻¹. It reads `lower` only below the diagonal.
  void (*invert_unit_lower)(const Tile& lower, const Tile& out);
  void (*pointwise)(Pointwise function, const PointwiseRows& rows, Index n);
  /// The largest of n ≥ 1 values. With a NaN among them the result is unspecified.
  float (*maximum)(float* values, Index n);
  /// out = exp(factor · values - shift). Returns its sum, taken before rounding.
  float (*exponentiate)(float* values, float factor, float shift, Row out, Index n);
  /// out = sigmoid(values), and may be in place. NaN stays NaN.
  void (*sigmoid)(float* values, float* out, Index n);
  /// Transposes: line j of `out` gets column j of `sums`, divided by divisors[j] unless that is
  /// null.
  void (*write_columns)(const Tile& sums, const float* divisors, const Operand& out);

  /// Rounds the f32 sums into row.gate and row.up, and from the rounded values computes
  ///   row.out = row.weight · function(gate) · up.
  void (*activate)(Activation activation, float* gate_sums, float* up_sums,
                   const ActivationRow& row, Index n);
  /// Writes row.d_gate and row.d_up, which may replace gate and up, and recomputes row.out. The
  /// gradient of row.weight is the sum of `d_weights`, which gets a term for each kSummedColumns.
  void (*activate_backward)(Activation activation, float* d_out, const ActivationRow& row, Index n,
                            float* d_weights);

  /// RMSNorm of one row. Returns the inverse root mean square.
  float (*norm_forward)(Row input, float* weight, float epsilon, Row normalized, Row out, Index n);
  /// Adds to d_input and d_weight.
  void (*norm_backward)(Row d_out, Row normalized, float* weight, float inverse_rms, Row d_input,
                        float* d_weight, Index n);
  void (*rotate_forward)(const RotaryRow& rotary, Row input, Row out);
  /// Adds to d_weight. `scratch` holds head_dim floats.
  void (*rotate_backward)(const RotaryRow& rotary, Row input, Row d_out, Row d_input,
                          float* d_weight, float* scratch);

  void (*adamw)(const AdamWRows& rows, const AdamWFactors& factors, Index n);
  /// The same with quantised moments, in place of those of `rows`.
  void (*adamw_quantized)(const AdamWRows& rows, std::uint16_t* state, const AdamWFactors& factors,
                          Index n);
};

/// The tables that this processor can run, best first.
const std::vector<const Simd*>& runnable_simd();

}  // namespace turnout::cpu
