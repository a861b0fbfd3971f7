// The expert layer. Its tensors and options come under the names in python/turnout/torch/_fused.py.

#include "ops/experts.h"

#include <nanobind/stl/string_view.h>

#include "bindings/kernel_call.h"
#include "core/error.h"
#include "ops/checks.h"
#include "ops/elementwise.h"

namespace turnout::bindings {
namespace {

Activation::Function function_named(std::string_view name) {
  using enum Activation::Function;
  if (name == "silu") return silu;
  if (name == "gelu") return gelu;
  if (name == "gelu_tanh") return gelu_tanh;
  if (name == "quick_gelu") return quick_gelu;
  require(name == "relu2", "activation '{}' is not known", name);
  return relu_squared;
}

// The differentiable tensors of a layer, or their gradients.
struct LayerTensors {
  Tensor input, route_weights;
  ExpertWeights weights;

  template <class Borrow>
  LayerTensors(const nb::dict& named, const Borrow& borrow)
      : input(borrow(named["x"])),
        route_weights(borrow(named["weights"])),
        weights{{borrow(named["gate_up"]), borrow(named["gate_up_a"]), borrow(named["gate_up_b"])},
                {borrow(named["down"]), borrow(named["down_a"]), borrow(named["down_b"])},
                borrow(named["gate_up_bias"]),
                borrow(named["down_bias"])} {}
};

struct LayerCall : KernelCall {
  ExpertWeights weights;
  ExpertBatch batch;
  Tensor chosen;

  LayerCall(nb::handle place, const nb::dict& named, const nb::dict& options) : KernelCall(place) {
    const LayerTensors layer(named, [&](nb::handle capsule) { return borrow(capsule); });
    weights = layer.weights;
    weights.gate_up.lora_scale = nb::cast<float>(options["gate_up_scale"]);
    weights.down.lora_scale = nb::cast<float>(options["down_scale"]);
    batch = {.input = layer.input,
             .route_weights = layer.route_weights,
             .plan = {},
             .activation = {function_named(nb::cast<std::string_view>(options["activation"])),
                            nb::cast<bool>(options["gated"]), nb::cast<float>(options["limit"]),
                            nb::cast<float>(options["up_offset"]),
                            nb::cast<bool>(options["interleaved"])},
             .preactivations = borrow_output(named["preactivations"]),
             .low_rank = {borrow(named["gate_up_low"]), borrow(named["down_low"])}};
    chosen = borrow(named["chosen"]);
    check_rank("chosen", chosen, 2);
  }

  // Sorting again in the backward pass costs less than keeping the plan would.
  void sort_routes(Context& context) {
    batch.plan = RoutePlan::allocate(context.workspace(), chosen.size(0), chosen.size(1),
                                     weights.down.weight.size(0));
    plan_routes(context, chosen, batch.plan);
  }
};

void forward(nb::handle place, const nb::dict& named, const nb::dict& options, nb::handle result) {
  LayerCall call(place, named, options);
  const Tensor out = call.borrow_output(result);
  call.run_there([&](Context& context) {
    call.sort_routes(context);
    experts_forward(context, call.weights, call.batch, out);
    // Saved tensors are an operator's results, so their unused rows must be defined. On a GPU the
    // kernels have already cleared them.
    if (call.is_on_gpu()) return;
    const Tensor& offsets = call.batch.plan.offsets;
    const Index routed = offsets.data<Index>()[offsets.size(0) - 1];
    const auto& [gate_up_low, down_low] = call.batch.low_rank;
    for (const Tensor& saved : {call.batch.preactivations, gate_up_low, down_low}) {
      if (saved.size(0) > routed) fill(context, saved.slice(0, routed, saved.size(0) - routed), 0);
    }
  });
}

bool has_any(const Projection& gradients) {
  return gradients.weight || gradients.lora_a || gradients.lora_b;
}

void backward(nb::handle place, const nb::dict& named, const nb::dict& options, nb::handle gradient,
              const nb::dict& results) {
  LayerCall call(place, named, options);
  const Tensor d_out = call.borrow(gradient);
  const LayerTensors d(results, [&](nb::handle capsule) { return call.borrow_output(capsule); });
  call.run_there([&](Context& context) {
    call.sort_routes(context);
    const auto deltas = ExpertDeltas::allocate(
        context.workspace(), call.batch, d_out,
        {.before_activation =
             d.input || d.route_weights || has_any(d.weights.gate_up) || d.weights.gate_up_bias,
         .down = d.weights.down.weight || d.weights.down.lora_a});
    experts_backward_input(context, call.weights, call.batch, deltas, d.input, d.route_weights);
    experts_backward_weights(context, call.batch, deltas, d.weights, Write::overwrite);
  });
}

void sort_routes(nb::handle place, nb::handle chosen_experts, nb::handle sorted_routes,
                 nb::handle bounds) {
  KernelCall call(place);
  const Tensor chosen = call.borrow(chosen_experts);
  const Tensor order = call.borrow(sorted_routes);
  const Tensor offsets = call.borrow(bounds);
  check_rank("chosen", chosen, 2);
  check_dense("order", order, DType::i64, {chosen.elements()});
  const Index experts = check_offsets(offsets);
  call.run_there([&](Context& context) {
    auto plan = RoutePlan::allocate(context.workspace(), chosen.size(0), chosen.size(1), experts);
    plan.row_route = order;
    plan.offsets = offsets;
    plan_routes(context, chosen, plan);
  });
}

}  // namespace

void bind_experts(nb::module_& module) {
  module.def("experts_forward", forward);
  module.def("experts_backward", backward);
  module.def("sort_routes", sort_routes);
}

}  // namespace turnout::bindings
