// The expert layer on the CPU. The permutation is fused into the GEMMs' reads, and the activation
// into their epilogues.

#include "backend/cpu/gemm/projection.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"

namespace turnout::cpu {
namespace {

// Scratch for one tile's columns of a row that is not saved.
struct SpareRow {
  float values[kMostBlockColumns];
};

// Moves between interleaved pairs and the gate's n values followed by up's.
void split_pairs(const float* __restrict pairs, float* __restrict sides, Index n) {
  for (Index i = 0; i < n; ++i) {
    sides[i] = pairs[2 * i];
    sides[n + i] = pairs[2 * i + 1];
  }
}

void join_pairs(const float* __restrict sides, float* __restrict pairs, Index n) {
  for (Index i = 0; i < n; ++i) {
    pairs[2 * i] = sides[i];
    pairs[2 * i + 1] = sides[n + i];
  }
}

class CpuSteps : public ExpertSteps {
 public:
  explicit CpuSteps(const ExpertCall& call)
      : call_(call),
        batch_(call.batch),
        context_(call.context),
        groups_(context_, batch_.plan.offsets, call.rows),
        is_bf16_(is_bf16(batch_.preactivations)),
        gemm_sides_(batch_.activation.is_interleaved ? 1 : call.sides) {}

  void project(const RowSource& input, const Projection& projection, const Tensor& low_rank,
               const Tensor& out, float factor) const override {
    GroupedProjection(context_, groups_, input, projection, low_rank).scale_into(out, factor);
  }

  void project_down(const Tensor& activations, const Tensor& out) const override {
    const GroupedProjection down(context_, groups_, {activations}, call_.weights.down,
                                 batch_.low_rank.down);
    const Tensor& bias = call_.weights.down_bias;
    if (!bias) return down.run_into(out);
    const auto finish = [&](const OutputTile& tile, Index row, float* sums) {
      const Simd& simd = simd_of(context_);
      simd.scale(row_of(bias, tile.group) + tile.column, route_weight(row), sums, tile.columns,
                 true);
      simd.scale(sums, 1, row_of(out, row) + tile.column, tile.columns, false);
    };
    const Operand touched = operand_of(out);
    down.run(0, {finish, {&touched, 1}});
  }

  void activate(const Tensor& activations) const override { activate_from(0, activations); }

  void restore_activations(const Tensor& activations) const override {
    const Index sums = call_.sides * call_.width;
    const Tensor spare = worker_scratch(context_, "experts.spare", 2 * sums + call_.width);
    parallel_rows(context_, {call_.saved_rows, call_.width}, [&](Index row, Index, int worker) {
      if (row >= groups_.end()) return;
      auto* widened = spare.row<float>(worker);
      simd_of(context_).scale(row_of(batch_.preactivations, row), 1, widened, sums, false);
      if (batch_.activation.is_interleaved) {
        split_pairs(widened, widened + sums, call_.width);
        widened += sums;
      }
      simd_of(context_).activate(
          batch_.activation, widened, widened + sums - call_.width,
          {is_bf16_, route_weight(row), widened + sums, widened + sums, activations.row(row)},
          call_.width);
    });
    activate_from(call_.saved_rows, activations);
  }

  void differentiate(const ExpertDeltas& deltas, const Projection& down_transposed,
                     const Tensor& addend, const Tensor& d_route_weights) const override {
    // Each recomputed row lies where its gradient will, so recomputing takes no memory.
    recompute_overflow(deltas.d_preactivations);
    const GroupedProjection down(context_, groups_, {deltas.d_out, batch_.plan.row_token},
                                 down_transposed, deltas.d_low_rank.down);
    const Tensor partial_sums = context_.workspace().allocate(
        "experts.d_route_weights", DType::f32, {call_.rows, ceil_div(call_.width, kSummedColumns)});
    const auto finish = [&](const OutputTile& tile, Index row, float* sums) {
      if (addend)
        simd_of(context_).scale(row_of(addend, row) + tile.column, 1, sums, tile.columns, true);
      float* d_weights = partial_sums.row<float>(row) + tile.column / kSummedColumns;
      if (batch_.activation.is_interleaved)
        return differentiate_pairs(deltas, tile, row, sums, d_weights);
      SpareRow spare;
      const bool is_saved = row < call_.saved_rows;
      const Row d_gate = row_of(deltas.d_preactivations, row) + tile.column;
      const Row gate = is_saved ? row_of(batch_.preactivations, row) + tile.column : d_gate;
      void* out =
          deltas.activations ? (row_of(deltas.activations, row) + tile.column).data : spare.values;
      simd_of(context_).activate_backward(
          batch_.activation, sums,
          {is_bf16_, route_weight(row), gate.data, up_of(gate), out, d_gate.data, up_of(d_gate)},
          tile.columns, d_weights);
    };
    const auto touched = halves_of({saved_for_all(), deltas.d_preactivations, deltas.activations});
    down.run(0, {.finish = finish, .touched = touched, .column_unit = kSummedColumns});
    if (d_route_weights) gather_route_gradients(partial_sums, d_route_weights);
  }

  void combine(const Tensor& rows, const Tensor& out) const override {
    turnout::sum_rows(context_, rows, batch_.plan.route_row, out);
  }

 private:
  GroupedProjection gate_up() const {
    return {
        context_,   groups_, call_.routed_input(), call_.weights.gate_up, batch_.low_rank.gate_up,
        gemm_sides_};
  }

  void* up_of(Row gate) const { return (gate + (call_.sides - 1) * call_.width).data; }

  // The saved pre-activations if they cover every routed row, and otherwise an absent tensor.
  Tensor saved_for_all() const {
    return !context_.is_dry_run() && call_.saved_rows >= groups_.end() ? batch_.preactivations
                                                                       : Tensor();
  }

  // Cuts each present matrix into its parts of `width` columns (gate and up), for prefetching.
  std::vector<Operand> halves_of(std::initializer_list<Tensor> matrices) const {
    std::vector<Operand> halves;
    if (context_.is_dry_run() || batch_.activation.is_interleaved) return halves;
    for (const Tensor& matrix : matrices) {
      for (Index column = 0; matrix && column < matrix.size(1); column += call_.width) {
        halves.push_back(operand_of(matrix).from(0, column));
      }
    }
    return halves;
  }

  float route_weight(Index row) const {
    if (!batch_.route_weights) return 1;
    const float* weights = batch_.route_weights.data<float>();
    const Index* routes = batch_.plan.row_route.data<Index>();
    if (row + kStripRows < groups_.end()) __builtin_prefetch(weights + routes[row + kStripRows]);
    return weights[routes[row]];
  }

  void add_gate_up_bias(const OutputTile& tile, float* sums) const {
    const Tensor& bias = call_.weights.gate_up_bias;
    for (Index side = 0; bias && side < gemm_sides_; ++side) {
      simd_of(context_).scale(row_of(bias, tile.group) + (side * call_.width + tile.column), 1,
                              sums + side * tile.side_stride, tile.columns, true);
    }
  }

  // The tile's columns are pairs of gate and up.
  void activate_pairs(const OutputTile& tile, Index row, float* sums,
                      const Tensor& activations) const {
    const Simd& simd = simd_of(context_);
    const Index n = tile.columns / 2;
    if (row < call_.saved_rows)
      simd.scale(sums, 1, row_of(batch_.preactivations, row) + tile.column, tile.columns, false);
    SpareRow sides, spare;
    split_pairs(sums, sides.values, n);
    simd.activate(batch_.activation, sides.values, sides.values + n,
                  {is_bf16_, route_weight(row), spare.values, spare.values,
                   (row_of(activations, row) + tile.column / 2).data},
                  n);
  }

  // The tile's columns are the activation's.
  void differentiate_pairs(const ExpertDeltas& deltas, const OutputTile& tile, Index row,
                           float* sums, float* d_weights) const {
    const Simd& simd = simd_of(context_);
    const Index n = tile.columns;
    const Row d_pairs = row_of(deltas.d_preactivations, row) + 2 * tile.column;
    float pairs[2 * kMostBlockColumns], sides[2 * kMostBlockColumns];
    simd.scale(
        row < call_.saved_rows ? row_of(batch_.preactivations, row) + 2 * tile.column : d_pairs, 1,
        pairs, 2 * n, false);
    split_pairs(pairs, sides, n);
    simd.activate_backward(batch_.activation, sums,
                           {false, route_weight(row), sides, sides + n, pairs, sides, sides + n}, n,
                           d_weights);
    if (deltas.activations)
      simd.scale(pairs, 1, row_of(deltas.activations, row) + tile.column, n, false);
    join_pairs(sides, pairs, n);
    simd.scale(pairs, 1, d_pairs, 2 * n, false);
  }

  void activate_from(Index first_row, const Tensor& activations) const {
    const auto finish = [&](const OutputTile& tile, Index row, float* sums) {
      add_gate_up_bias(tile, sums);
      if (batch_.activation.is_interleaved) return activate_pairs(tile, row, sums, activations);
      SpareRow spare;
      const bool is_saved = row < call_.saved_rows;
      const Row gate = is_saved ? row_of(batch_.preactivations, row) + tile.column : spare.values;
      simd_of(context_).activate(
          batch_.activation, sums, sums + (call_.sides - 1) * tile.side_stride,
          {is_bf16_, route_weight(row), gate.data, is_saved ? up_of(gate) : gate.data,
           (row_of(activations, row) + tile.column).data},
          tile.columns);
    };
    gate_up().run(first_row, {finish, halves_of({saved_for_all(), activations})});
  }

  // Puts the pre-activations that were not saved in the same rows of `out`.
  void recompute_overflow(const Tensor& out) const {
    gate_up().run(call_.saved_rows, {[&](const OutputTile& tile, Index row, float* sums) {
                    add_gate_up_bias(tile, sums);
                    for (Index side = 0; side < gemm_sides_; ++side) {
                      simd_of(context_).scale(sums + side * tile.side_stride, 1,
                                              row_of(out, row) + (side * call_.width + tile.column),
                                              tile.columns, false);
                    }
                  }});
  }

  // Adds up each route weight's gradient from its partial sums, one for each block of columns.
  void gather_route_gradients(const Tensor& partial_sums, const Tensor& d_route_weights) const {
    parallel_rows(context_, {d_route_weights.elements(), 1}, [&](Index route, Index, int) {
      const Index row = batch_.plan.route_row.data<Index>()[route];
      float sum = 0;
      for (Index block = 0; row >= 0 && block < partial_sums.size(1); ++block)
        sum += partial_sums.row<float>(row)[block];
      d_route_weights.data<float>()[route] = sum;
    });
  }

  const ExpertCall& call_;
  const ExpertBatch& batch_;
  Context& context_;
  Groups groups_;
  bool is_bf16_;      // Whether the pre-activations and activations are bf16.
  Index gemm_sides_;  // To the first GEMM, interleaved gate and up are one side.
};

}  // namespace

std::unique_ptr<ExpertSteps> expert_steps(const ExpertCall& call) {
  return std::make_unique<CpuSteps>(call);
}

}  // namespace turnout::cpu
