#include "kernels/cuda/gpu.h"
#include "kernels/cuda/kernels.h"

namespace turnout::cuda {
namespace {

// Which rows are whose is known only on the GPU, so if any pre-activations were not saved, all are
// recomputed.
class GpuSteps : public ExpertSteps {
 public:
  explicit GpuSteps(const ExpertCall& call)
      : call_(call), batch_(call.batch), context_(call.context), gpu_(*call.context.gpu()) {}

  void project(const RowSource& input, const Projection& projection, const Tensor& low_rank,
               const Tensor& out, float factor) const override {
    cuda::grouped_forward(context_, input, projection.weight, batch_.plan.offsets, out, factor);
    if (!projection.lora_b) return;
    cuda::grouped_forward(context_, {low_rank}, projection.lora_b, batch_.plan.offsets, out, factor,
                          Write::accumulate);
  }

  void activate(const Tensor& activations) const override {
    const Arena::Scope scope(context_.workspace());
    const Tensor all = saves_all() ? batch_.preactivations : rows_of(call_.sides * call_.width);
    project_tokens(all);
    gpu_.launch(context_, Activate{reading(all), pack_rows("an expert", activations),
                                   pack_rows("an expert", batch_.preactivations),
                                   saves_all() ? 0 : call_.saved_rows});
  }

  void restore_activations(const Tensor& activations) const override {
    const Arena::Scope scope(context_.workspace());
    const Tensor all =
        saves_all() ? batch_.preactivations : project_tokens(rows_of(call_.sides * call_.width));
    gpu_.launch(context_, Activate{reading(all), pack_rows("an expert", activations), {}, 0});
  }

  void differentiate(const ExpertDeltas& deltas, const Tensor& d_route_weights) const override {
    const Arena::Scope scope(context_.workspace());
    const Tensor all =
        saves_all() ? batch_.preactivations : project_tokens(deltas.d_preactivations);
    const Tensor d_activations = rows_of(call_.width);
    project({deltas.d_out, batch_.plan.row_token}, transposed(call_.weights.down),
            deltas.d_low_rank.down, d_activations, 1);
    auto* parts =
        context_.workspace()
            .allocate("gpu.d_weights", DType::f32, {call_.rows, DifferentiateActivation::kThreads})
            .data<float>();
    gpu_.launch(context_,
                DifferentiateActivation{reading(all), pack_rows("an expert", d_activations),
                                        pack_rows("an expert", deltas.d_preactivations),
                                        pack_rows("an expert", deltas.activations), parts});
    if (!d_route_weights) return;
    gpu_.launch(context_,
                SumWeightGradients{parts, batch_.plan.route_row.data<Index>(),
                                   d_route_weights.elements(), d_route_weights.data<float>()});
  }

  void combine(const Tensor& rows, const Tensor& out) const override {
    gpu_.launch(context_, CombineRows{pack_rows("the output", rows), pack_rows("the output", out),
                                      batch_.plan.route_row.data<Index>(), call_.tokens,
                                      batch_.plan.route_row.size(1), call_.hidden / kPackElements});
  }

 private:
  bool saves_all() const { return call_.saved_rows == call_.rows; }

  Tensor rows_of(Index columns) const {
    return context_.workspace().allocate("gpu.rows", DType::bf16, {call_.rows, columns});
  }

  Tensor project_tokens(const Tensor& out) const {
    project(call_.routed_input(), call_.weights.gate_up, batch_.low_rank.gate_up, out, 1);
    return out;
  }

  Preactivations reading(const Tensor& values) const {
    return {batch_.activation,
            pack_rows("an expert", values),
            call_.rows,
            call_.width / kPackElements,
            batch_.route_weights.data<float>(),
            batch_.plan.row_route.data<Index>()};
  }

  const ExpertCall& call_;
  const ExpertBatch& batch_;
  Context& context_;
  const Gpu& gpu_;
};

}  // namespace

std::unique_ptr<ExpertSteps> expert_steps(const ExpertCall& call) {
  return std::make_unique<GpuSteps>(call);
}

}  // namespace turnout::cuda
