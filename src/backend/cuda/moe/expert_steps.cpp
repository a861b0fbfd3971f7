// The expert layer on a GPU. Nothing is fused into a GEMM, so each step is one more pass over
// memory.

#include "backend/cuda/gemm/dense.h"
#include "backend/cuda/gemm/grouped.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/moe/activation.h"
#include "backend/cuda/moe/expert_bias.h"
#include "backend/cuda/moe/gather.h"
#include "backend/cuda/rowwise/host.h"

namespace turnout::cuda {
namespace {

// Only the GPU knows which rows belong to which expert, so if any pre-activations were not saved,
// all are recomputed.
class GpuExpertSteps : public ExpertSteps {
 public:
  explicit GpuExpertSteps(const ExpertCall& call)
      : call_(call), batch_(call.batch), context_(call.context) {}

  void gather(const RowSource& source, const Tensor& out) const override {
    gather_into(context_, source, out);
  }

  // The adapter's term is the smaller, so it goes first, and rounding it costs next to nothing.
  void project(const RowSource& input, const Projection& projection, const Tensor& low_rank,
               const Tensor& out, float factor) const override {
    const Arena::Scope scope(context_.workspace());
    if (projection.lora_b) multiply(low_rank, projection.lora_b, out, factor, Write::overwrite);
    multiply(gathered(context_, input), projection.weight, out, factor,
             projection.lora_b ? Write::accumulate : Write::overwrite);
  }

  void project_down(const Tensor& activations, const Tensor& out) const override {
    project({activations}, call_.weights.down, batch_.low_rank.down, out, 1);
    add_bias(call_.weights.down_bias, batch_.route_weights, out);
  }

  void activate(const Tensor& activations) const override {
    const Arena::Scope scope(context_.workspace());
    const Tensor all = room_for_preactivations();
    project_tokens(all);
    activate_rows(all, activations, call_.saves_all() ? 0 : call_.saved_rows);
  }

  void restore_activations(const Tensor& activations) const override {
    const Arena::Scope scope(context_.workspace());
    const Tensor all = room_for_preactivations();
    if (!call_.saves_all()) project_tokens(all);
    activate_rows(all, activations, 0);
  }

  void differentiate(const ExpertDeltas& deltas, const Projection& down_transposed,
                     const Tensor& addend, const Tensor& d_route_weights) const override {
    const Arena::Scope scope(context_.workspace());
    const Tensor d_activations = allocate_rows(call_.width);
    // Each recomputed row lies where its gradient will, so recomputing takes no memory.
    const Tensor all = call_.saves_all() ? batch_.preactivations : deltas.d_preactivations;
    if (!call_.saves_all()) project_tokens(all);
    project(routed_d_out(batch_, deltas), down_transposed, deltas.d_low_rank.down, d_activations,
            1);
    if (addend) turnout::copy(context_, addend, d_activations, Write::accumulate);
    if (d_route_weights) set_bytes(context_, d_route_weights, 0);
    const auto run = [&]<class Matrix>(std::type_identity<Matrix>) {
      using Kernel = DifferentiateRows<Matrix>;
      launch(context_, {ceil_div(call_.rows, Kernel::kWarps)},
             Kernel{reading<Matrix>(all), call_.rows, Matrix(rows_of(d_activations)),
                    halves<Matrix>(deltas.d_preactivations), Matrix(rows_of(deltas.activations)),
                    pointer<float>(d_route_weights)});
    };
    with_matrix_type({all, d_activations, deltas.d_preactivations, deltas.activations}, run);
  }

  void combine(const Tensor& rows, const Tensor& out) const override {
    turnout::sum_rows(context_, rows, batch_.plan.route_row, out);
  }

 private:
  void multiply(const Tensor& input, const WeightView& weights, const Tensor& out, float factor,
                Write write) const {
    skips_routing(batch_)
        ? multiply_by_weights(context_, input, weights, out, factor, write)
        : multiply_groups(context_, input, weights, batch_.plan.offsets, out, factor, write);
  }

  Tensor allocate_rows(Index columns) const {
    return context_.workspace().allocate("experts.rows", batch_.preactivations.dtype(),
                                         {call_.rows, columns});
  }

  // A smaller batch may save too few rows where the planned one saved all, so the spare buffer is
  // allocated in either case.
  Tensor room_for_preactivations() const {
    const Tensor spare = allocate_rows(call_.sides * call_.width);
    return call_.saves_all() ? batch_.preactivations : spare;
  }

  void project_tokens(const Tensor& out) const {
    project(call_.routed_input(), call_.weights.gate_up, batch_.low_rank.gate_up, out, 1);
    add_bias(call_.weights.gate_up_bias, {}, out);
  }

  void add_bias(const Tensor& bias, const Tensor& route_weights, const Tensor& out) const {
    if (!bias) return;
    launch_each_cell(context_, call_.rows, ceil_div(out.size(1), kPackElements),
                     AddExpertBias{rows_of(bias), rows_of(out), pointer<Index>(batch_.plan.offsets),
                                   bias.size(0), pointer<float>(route_weights),
                                   pointer<Index>(batch_.plan.row_route)});
  }

  void activate_rows(const Tensor& all, const Tensor& activations, Index kept_rows) const {
    const auto spread = RowSpread::over_packs(call_.width);
    const auto run = [&]<class Matrix>(std::type_identity<Matrix>) {
      using Kernel = ActivateRows<Matrix>;
      launch(context_, {ceil_div(spread.count(call_.rows), Kernel::kThreads)},
             Kernel{reading<Matrix>(all), Matrix(rows_of(activations)),
                    halves<Matrix>(batch_.preactivations), call_.rows, kept_rows, spread});
    };
    with_matrix_type({all, activations, batch_.preactivations}, run);
  }

  template <class Run>
  void with_matrix_type(std::initializer_list<Tensor> matrices, const Run& run) const {
    if (batch_.activation.is_interleaved) return run(std::type_identity<SpacedRows>{});
    const auto fits = [](const Tensor& matrix) { return WholePackRows::fits(rows_of(matrix)); };
    call_.width % kPackElements == 0 && std::ranges::all_of(matrices, fits)
        ? run(std::type_identity<WholePackRows>{})
        : run(std::type_identity<Rows>{});
  }

  template <class Matrix>
  GateAndUp<Matrix> halves(const Tensor& matrix) const {
    if constexpr (std::is_same_v<Matrix, SpacedRows>) {
      return {Matrix(rows_of(matrix), 2),
              Matrix(rows_of(matrix.slice(1, 1, matrix.size(1) - 1)), 2)};
    }
    return {Matrix(rows_of(matrix.slice(1, 0, call_.width))),
            Matrix(rows_of(matrix.slice(1, (call_.sides - 1) * call_.width, call_.width)))};
  }

  template <class Matrix>
  Preactivations<Matrix> reading(const Tensor& values) const {
    const Tensor& offsets = batch_.plan.offsets;
    return {batch_.activation,
            halves<Matrix>(values),
            call_.width,
            pointer<float>(batch_.route_weights),
            pointer<Index>(batch_.plan.row_route),
            pointer<Index>(offsets.slice(0, offsets.size(0) - 1, 1))};
  }

  const ExpertCall& call_;
  const ExpertBatch& batch_;
  Context& context_;
};

}  // namespace

std::unique_ptr<ExpertSteps> expert_steps(const ExpertCall& call) {
  return std::make_unique<GpuExpertSteps>(call);
}

}  // namespace turnout::cuda
