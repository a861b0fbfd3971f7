#pragma once

#include <cstdint>
#include <vector>

#include "core/dtype.h"
#include "kernels/activation.h"

// The contract between the CPU kernels and an instruction set. Blocking, threading and fusion are
// written once, above this table; each instruction set fills it with single-threaded loops.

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

/// One side of a product, indexed by (outer, depth). Outer is the output's row for the left side
/// and its column for the right. Memory holds it as lines, each contiguous along one of the two.
struct Operand {
  Row start;
  Index line_stride;
  bool lines_run_along_depth;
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
};

/// Packed operands are made of 32-bit words: one f32, or two bf16 that are neighbours in depth.
/// Both are typed as float, and only ever moved as bits.
using Word = float;

/// The left side is multiplied in strips of this many rows, whose words are broadcast.
constexpr Index kStripRows = 6;
/// No instruction set has more floats in a vector.
constexpr Index kMostLanes = 16;
/// No micro-kernel packs more columns at once.
constexpr Index kMostBlockColumns = 512;

struct PackedLeft {
  const Word* data;
  Index strip_stride, row_stride, word_stride;
};

/// The right side is loaded as vectors, from panels of [words][panel_columns].
struct PackedRight {
  const Word* data;
  Index panel_stride;
};

/// An f32 output whose rows have room for `columns` rounded up to kMostLanes. What lies in that
/// padding is overwritten.
struct Tile {
  float* data;
  Index stride, rows, columns;

  float* row(Index i) const { return data + i * stride; }
};

struct MicroKernel {
  Index depth_per_word;
  Index panel_columns;
  Index block_columns;  // So many packed columns fill half of the second-level cache.

  /// `buffer` holds left_words(rows, depth).
  PackedLeft (*pack_left)(const Operand& source, Index rows, Index depth, Word* buffer);
  /// `buffer` holds right_words(columns, depth). The last vector is padded with zeros.
  PackedRight (*pack_right)(const Operand& source, Index columns, Index depth, Word* buffer);
  /// out (+)= left · right. It may use fewer rows, columns or words than were packed.
  void (*multiply)(const PackedLeft& left, const PackedRight& right, Index words, const Tile& out,
                   bool accumulate);

  Index words(Index depth) const { return ceil_div(depth, depth_per_word); }
  Index left_words(Index rows, Index depth) const {
    return round_up(rows, kStripRows) * (words(depth) + kMostLanes);
  }
  Index right_words(Index columns, Index depth) const {
    return round_up(columns, panel_columns) * (words(depth) + 1);
  }
};

/// Without a gate, only the first is used.
struct GatedRows {
  Row gate, up;
};

struct RotaryRow {
  float* weight;  // Null for no norm.
  float* cosines_then_sines;
  Index heads, head_dim;
  float epsilon;
};

struct AdamWFactors {
  float gradient_scale, beta1, gain1, beta2, gain2, decay, step_size, correction2, epsilon;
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

  /// out (+)= factor · input.
  void (*scale)(Row input, float factor, Row out, Index n, bool accumulate);
  float (*dot)(Row first, Row second, Index n);
  /// Of at least one value. With a NaN among them it is unspecified.
  float (*maximum)(float* values, Index n);
  /// out = exp(factor · values - shift). Returns its sum, taken before rounding.
  float (*exponentiate)(float* values, float factor, float shift, Row out, Index n);
  /// NaN stays NaN. `out` may be `values`.
  void (*sigmoid)(float* values, float* out, Index n);
  /// probabilities = exp(factor · scores - shift); d_scores = factor · probabilities ·
  /// (d_probabilities - offset).
  void (*softmax_backward)(float* scores, float* d_probabilities, float factor, float shift,
                           float offset, Row probabilities, Row d_scores, Index n);

  /// Rounds `sums` into `saved`; out = weight · activation, from the rounded values.
  void (*activate)(Activation activation, GatedRows sums, float weight, GatedRows saved, Row out,
                   Index n);
  /// Also writes `out` again. Returns the gradient of `weight`. `d_saved` may be `saved`.
  float (*activate_backward)(Activation activation, float* d_out, GatedRows saved, float weight,
                             GatedRows d_saved, Row out, Index n);

  /// Returns the inverse root mean square.
  float (*norm_forward)(Row input, float* weight, float epsilon, Row normalized, Row out, Index n);
  /// Adds to d_input and d_weight.
  void (*norm_backward)(Row d_out, Row normalized, float* weight, float inverse_rms, Row d_input,
                        float* d_weight, Index n);
  void (*rotate_forward)(const RotaryRow& rotary, Row input, Row out);
  /// Adds to d_weight. `scratch` holds head_dim floats.
  void (*rotate_backward)(const RotaryRow& rotary, Row input, Row d_out, Row d_input,
                          float* d_weight, float* scratch);

  void (*adamw)(const AdamWRows& rows, const AdamWFactors& factors, Index n);
};

/// The tables that this processor can run, best first.
const std::vector<const Simd*>& runnable_simd();

}  // namespace turnout::cpu
