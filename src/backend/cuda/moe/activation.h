#pragma once

#include <type_traits>

#include "backend/cuda/reduce.h"
#include "backend/cuda/row_spread.h"
#include "backend/cuda/rowwise/packs.h"
#include "ops/activation.h"

// The experts' activation and its gradients. `Matrix` is Rows, WholePackRows or SpacedRows.

namespace turnout::cuda {

struct ActivationPoint {
  float value, slope;
};

/// The value and derivative of x · sigmoid(inner), given inner and its derivative.
TURNOUT_DEVICE ActivationPoint sigmoid_gated(float x, float inner, float inner_slope) {
  const float open = 1 / (1 + expf(-inner)), value = x * open;
  return {value, fmaf(value, (1 - open) * inner_slope, open)};
}

/// The forward and backward kernels must get the same bits, so every multiply-add is explicit.
template <Activation::Function kFunction>
TURNOUT_DEVICE ActivationPoint activation_at(float x) {
  if constexpr (kFunction == Activation::Function::silu) {
    return sigmoid_gated(x, x, 1);
  } else if constexpr (kFunction == Activation::Function::quick_gelu) {
    return sigmoid_gated(x, 1.702F * x, 1.702F);
  } else if constexpr (kFunction == Activation::Function::relu_squared) {
    return x < 0 ? ActivationPoint{0, 0} : ActivationPoint{x * x, 2 * x};
  } else if constexpr (kFunction == Activation::Function::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 1.59576912F, kCubic = 0.044715F * kLinear;
    return sigmoid_gated(x, x * fmaf(x * x, kCubic, kLinear), fmaf(x * x, 3 * kCubic, kLinear));
  } else {
    const float below = 0.5F * erfcf(-0.707106781F * x);
    return {x * below, fmaf(0.398942280F * x, expf(-0.5F * x * x), below)};
  }
}

struct ActivationPoints {
  Pack values, slopes;

  template <Activation::Function kFunction>
  static TURNOUT_DEVICE ActivationPoints of(const Pack& x) {
    ActivationPoints points;
    TURNOUT_UNROLL
    for (int j = 0; j < kPackElements; ++j) {
      const ActivationPoint point = activation_at<kFunction>(x[j]);
      points.values[j] = point.value;
      points.slopes[j] = point.slope;
    }
    return points;
  }

  static TURNOUT_DEVICE ActivationPoints of(Activation::Function function, const Pack& x) {
    using Function = Activation::Function;
    if (function == Function::silu) return of<Function::silu>(x);
    if (function == Function::gelu) return of<Function::gelu>(x);
    if (function == Function::quick_gelu) return of<Function::quick_gelu>(x);
    return function == Function::gelu_tanh ? of<Function::gelu_tanh>(x)
                                           : of<Function::relu_squared>(x);
  }
};

/// Every `step`-th column of a matrix, from its first. With a step of 2 it is one side of
/// interleaved pre-activations.
struct SpacedRows {
  char* data;
  Index stride, width;
  int step;
  bool is_bf16;

  explicit SpacedRows(const Rows& rows, int its_step = 1)
      : data(rows.data),
        stride(rows.stride),
        width((rows.width + its_step - 1) / its_step),
        step(its_step),
        is_bf16(rows.is_bf16) {}

  TURNOUT_DEVICE Pack load(Index row, Index column) const {
    const Rows all{data, stride, 0, is_bf16};
    return packs::each(
        [&](int i) { return column + i < width ? all.get(row, (column + i) * step) : 0; });
  }
  TURNOUT_DEVICE void store(Index row, Index column, const Pack& pack) const {
    const Rows all{data, stride, 0, is_bf16};
    TURNOUT_UNROLL
    for (int i = 0; i < kPackElements; ++i) {
      if (column + i < width) all.set(row, (column + i) * step, pack[i]);
    }
  }
};

/// The two halves of [rows, sides · width]. If the activation is not gated, both are the whole.
template <class Matrix>
struct GateAndUp {
  Matrix gate, up;
};

/// The inputs of both the forward and the backward kernel.
template <class Matrix>
struct Preactivations {
  Activation activation;
  GateAndUp<Matrix> sides;
  Index width;
  const float* route_weights;  // Null means all ones.
  const Index* row_route;
  /// Points to the last offset, which counts the rows that have an expert.
  const Index* routed_rows;

  TURNOUT_DEVICE float weight(Index row) const {
    return route_weights != nullptr ? route_weights[row_route[row]] : 1;
  }

  /// The gate's side of the activation, and its slope.
  TURNOUT_DEVICE ActivationPoints gate_side(const Pack& gate) const {
    const float limit = activation.limit;
    ActivationPoints points = ActivationPoints::of(
        activation.function, packs::each([&](int j) { return gate[j] > limit ? limit : gate[j]; }));
    TURNOUT_UNROLL
    for (int j = 0; j < kPackElements; ++j)
      points.slopes[j] = gate[j] > limit ? 0 : points.slopes[j];
    return points;
  }

  TURNOUT_DEVICE bool is_clamped(float up) const { return fabsf(up) > activation.limit; }
  TURNOUT_DEVICE float up_side(float up) const {
    return (is_clamped(up) ? copysignf(activation.limit, up) : up) + activation.up_offset;
  }

  /// Returns ones if the activation is not gated. It loads even then, so that no branch separates
  /// this load from the gate's.
  TURNOUT_DEVICE Pack up(Index row, Index column) const {
    Pack pack = sides.up.load(row, column);
    TURNOUT_UNROLL
    for (int j = 0; j < kPackElements; ++j) pack[j] = activation.gated ? pack[j] : 1;
    return pack;
  }
};

/// out = weight · activation. It also copies the first `kept_rows` pre-activations to `kept`.
template <class Matrix>
struct ActivateRows {
  static constexpr int kThreads = 256, kBlocksPerSm = std::is_same_v<Matrix, WholePackRows> ? 5 : 4;

  Preactivations<Matrix> input;
  Matrix out;
  GateAndUp<Matrix> kept;
  Index rows, kept_rows;
  RowSpread spread;

  TURNOUT_DEVICE void operator()() const {
    const Index i = Index{simt::block_x()} * kThreads + simt::thread(), row = spread.row(i);
    if (row >= rows) return;
    const float weight = row < *input.routed_rows ? input.weight(row) : 0;
    for (Index column = spread.first_column(i); column < input.width;
         column += spread.column_step()) {
      const Pack gate = input.sides.gate.load(row, column), up = input.up(row, column);
      Pack result = input.gate_side(gate).values;
      TURNOUT_UNROLL
      for (int j = 0; j < kPackElements; ++j) result[j] = result[j] * input.up_side(up[j]) * weight;
      out.store(row, column, result);
      if (row >= kept_rows) continue;
      kept.gate.store(row, column, gate);
      if (input.activation.gated) kept.up.store(row, column, up);
    }
  }
};

/// The activation's backward pass, with a warp for each row. Rows past the last group are not
/// written.
template <class Matrix>
struct DifferentiateRows {
  static constexpr int kThreads = 128, kWarps = kThreads / simt::kWarp, kBlocksPerSm = 6;

  Preactivations<Matrix> input;
  Index rows;
  Matrix d_activations;
  GateAndUp<Matrix> d_preactivations;  // May alias the pre-activations.
  Matrix activations;                  // May be absent.
  float* d_route_weights;              // May be null.

  TURNOUT_DEVICE void operator()() const {
    const Index row = Index{simt::block_x()} * kWarps + simt::warp();
    if (row >= rows || row >= *input.routed_rows) return;
    const float weight = input.weight(row);
    float d_weight = 0;
    for (Index column = Index{simt::lane()} * kPackElements; column < input.width;
         column += Index{simt::kWarp} * kPackElements) {
      const Pack gate = input.sides.gate.load(row, column), up = input.up(row, column);
      const Pack gradient = d_activations.load(row, column);
      const auto [values, slopes] = input.gate_side(gate);
      Pack d_gate, d_up, result;
      TURNOUT_UNROLL
      for (int j = 0; j < kPackElements; ++j) {
        const float factor = input.up_side(up[j]);
        const float unweighted = values[j] * factor, weighted_gradient = gradient[j] * weight;
        d_weight += gradient[j] * unweighted;
        d_gate[j] = weighted_gradient * factor * slopes[j];
        d_up[j] = input.is_clamped(up[j]) ? 0 : weighted_gradient * values[j];
        result[j] = unweighted * weight;
      }
      d_preactivations.gate.store(row, column, d_gate);
      if (input.activation.gated) d_preactivations.up.store(row, column, d_up);
      if (activations.data != nullptr) activations.store(row, column, result);
    }
    if (d_route_weights == nullptr) return;
    d_weight = reduce_warp(d_weight, Sum{});
    if (simt::lane() == 0) d_route_weights[input.row_route[row]] = d_weight;
  }
};

}  // namespace turnout::cuda
