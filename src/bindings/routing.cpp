// The router. Its tensors come under the names in python/turnout/torch/_router.py.

#include "ops/routing.h"

#include <nanobind/stl/string.h>

#include <sstream>

#include "bindings/kernel_call.h"
#include "nn/moe/router_options.h"

namespace turnout::bindings {
namespace {

// An operator's argument can be text but not a dictionary, so each line is name=value.
RouterSettings settings_in(const std::string& lines) {
  RouterSettings settings;
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);) {
    const std::size_t equals = line.find('=');
    settings.parse(line.substr(0, equals), line.substr(equals + 1), "");
  }
  return settings;
}

struct RoutingCall : KernelCall {
  const nb::dict& named;
  RoutingInputs inputs;
  Routing routing;

  RoutingCall(nb::handle place, const nb::dict& tensors, Index length)
      : KernelCall(place),
        named(tensors),
        inputs{take("logits"),
               length,
               take("mask"),
               take("bias"),
               take("previous_counts"),
               {.seed_tensor = take("seed")}},
        routing{take("chosen"), take("weights"), take("selected"), take("aux_gradient")} {}

  Tensor take(const char* name) { return named.contains(name) ? borrow(named[name]) : Tensor(); }
};

class PythonRouter {
 public:
  PythonRouter(const std::string& settings, Index experts, Index top_k, bool has_bias,
               bool training)
      : router_(RouterOptions::resolve(settings_in(settings), {experts, top_k, has_bias}, "")),
        options_(training ? router_.training : router_.evaluation) {}

  bool has_constant_weights() const { return router_.has_constant_weights(); }

  void forward(nb::handle place, const nb::dict& tensors, Index length) const {
    RoutingCall call(place, tensors, length);
    const RoutingReport report{call.take("losses"), call.take("counts"), call.take("dropped")};
    call.run_there([&](Context& context) {
      route_forward(context, options_, call.inputs, call.routing, report);
    });
  }

  void backward(nb::handle place, const nb::dict& tensors, Index length) const {
    RoutingCall call(place, tensors, length);
    const RoutingGradients gradients{.weights = call.take("d_weights"),
                                     .losses = call.take("d_losses")};
    const Tensor d_logits = call.borrow_output(tensors["d_logits"]);
    call.run_there([&](Context& context) {
      route_backward(context, options_, call.inputs, call.routing, gradients, d_logits);
    });
  }

 private:
  RouterOptions router_;
  RoutingOptions options_;
};

void jitter_rows(nb::handle place, nb::handle x, float spread, nb::handle seed, nb::handle result) {
  KernelCall call(place);
  const Tensor input = call.borrow(x);
  const RoutingRng rng{.seed_tensor = call.borrow(seed)};
  const Tensor out = call.borrow_output(result);
  call.run_there([&](Context& context) { jitter(context, input, spread, rng, out); });
}

void update_bias(nb::handle place, nb::handle step_counts, float rate, nb::handle balancing_bias) {
  KernelCall call(place);
  const Tensor counts = call.borrow(step_counts);
  const Tensor bias = call.borrow(balancing_bias);
  call.run_there([&](Context& context) { update_router_bias(context, counts, rate, bias); });
}

}  // namespace

void bind_routing(nb::module_& module) {
  nb::class_<PythonRouter>(module, "Router")
      .def(nb::init<const std::string&, Index, Index, bool, bool>())
      .def_prop_ro("has_constant_weights", &PythonRouter::has_constant_weights)
      .def("forward", &PythonRouter::forward)
      .def("backward", &PythonRouter::backward);
  module.def("jitter", jitter_rows);
  module.def("update_router_bias", update_bias);
}

}  // namespace turnout::bindings
