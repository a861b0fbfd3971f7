#pragma once

#include <cmath>

#include "kernels/activation.h"
#include "kernels/cuda/elements.h"

// The experts' activation and its gradients. Rows that no group has hold zeros.

namespace turnout::cuda {

struct ValueWithSlope {
  float value, slope;
};

// x · sigmoid(inner), given inner and its slope.
TURNOUT_ANYWHERE ValueWithSlope sigmoid_gated(float x, float inner, float inner_slope) {
  const float open = 1 / (1 + expf(-inner));
  return {x * open, open + x * open * (1 - open) * inner_slope};
}

TURNOUT_ANYWHERE ValueWithSlope evaluate(Activation::Function function, float x) {
  if (function == Activation::Function::silu) return sigmoid_gated(x, x, 1);
  if (function == Activation::Function::relu_squared)
    return x < 0 ? ValueWithSlope{0, 0} : ValueWithSlope{x * x, 2 * x};
  if (function == Activation::Function::gelu_tanh) {  // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 1.59576912F, kCubic = 0.044715F * kLinear;
    return sigmoid_gated(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  }
  const float below = 0.5F * erfcf(-0.707106781F * x);
  return {x * below, below + 0.398942280F * x * expf(-0.5F * x * x)};
}

/// What both directions read.
struct Preactivations {
  Activation activation;
  PackRows values;             // Gate, then up.
  Index rows, packs;           // Of one side.
  const float* route_weights;  // Null is all ones.
  const Index* row_route;

  TURNOUT_ANYWHERE float weight(Index row) const {
    return route_weights != nullptr ? route_weights[row_route[row]] : 1;
  }
  TURNOUT_ANYWHERE Widened up(Index row, Index pack) const {
    return activation.gated ? values.load(row, packs + pack) : Widened{{1, 1, 1, 1, 1, 1, 1, 1}};
  }
};

/// out = weight · activation. It also copies the first `kept_rows` pre-activations to `kept`.
struct Activate {
  Preactivations input;
  PackRows out, kept;
  Index kept_rows;

  Index count() const { return input.rows * input.packs; }

  TURNOUT_ANYWHERE void operator()(Index i) const {
    const Index row = i / input.packs, pack = i % input.packs;
    const Widened gate = input.values.load(row, pack), up = input.up(row, pack);
    const float weight = input.weight(row);
    Widened result{};
    for (int j = 0; j < kPackElements; ++j)
      result[j] = evaluate(input.activation.function, gate[j]).value * up[j] * weight;
    out.store(row, pack, result);
    if (row >= kept_rows) return;
    kept.at(row, pack) = input.values.at(row, pack);
    if (input.activation.gated)
      kept.at(row, input.packs + pack) = input.values.at(row, input.packs + pack);
  }
};

/// A warp takes a row, and each of its threads leaves a part of the route weight's gradient.
struct DifferentiateActivation {
  static constexpr Index kThreads = 32;

  Preactivations input;
  PackRows d_activations;
  PackRows d_preactivations;  // It may be the input.
  PackRows activations;       // It may be absent.
  float* d_weight_parts;      // [rows, kThreads]

  Index count() const { return input.rows * kThreads; }

  TURNOUT_ANYWHERE void operator()(Index i) const {
    const Index row = i / kThreads;
    const float weight = input.weight(row);
    float d_weight = 0;
    for (Index pack = i % kThreads; pack < input.packs; pack += kThreads) {
      const Widened gate = input.values.load(row, pack), up = input.up(row, pack),
                    gradient = d_activations.load(row, pack);
      Widened d_gate{}, d_up{}, result{};
      for (int j = 0; j < kPackElements; ++j) {
        const ValueWithSlope at = evaluate(input.activation.function, gate[j]);
        d_weight += gradient[j] * (at.value * up[j]);
        d_gate[j] = gradient[j] * weight * up[j] * at.slope;
        d_up[j] = gradient[j] * weight * at.value;
        result[j] = at.value * up[j] * weight;
      }
      d_preactivations.store(row, pack, d_gate);
      if (input.activation.gated) d_preactivations.store(row, input.packs + pack, d_up);
      if (activations.data != nullptr) activations.store(row, pack, result);
    }
    d_weight_parts[i] = d_weight;
  }
};

struct SumWeightGradients {
  const float* parts;
  const Index* route_row;
  Index routes;
  float* d_route_weights;

  Index count() const { return routes; }

  TURNOUT_ANYWHERE void operator()(Index route) const {
    constexpr Index kParts = DifferentiateActivation::kThreads;
    const Index row = route_row[route];
    float sum = 0;
    for (Index part = 0; row >= 0 && part < kParts; ++part) sum += parts[row * kParts + part];
    d_route_weights[route] = sum;
  }
};

}  // namespace turnout::cuda
