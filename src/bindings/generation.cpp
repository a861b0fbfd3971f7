#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/python_bars.h"
#include "core/interruption.h"
#include "turnout/turnout.h"

namespace turnout::bindings {
namespace {

GenerateOptions generate_options_from(const nb::dict& given) {
  GenerateOptions options;
  const auto take = [&](const char* name, auto& option) {
    if (!given.contains(name) || nb::try_cast(nb::object(given[name]), option)) return;
    throw nb::type_error(
        (std::string(name) + " cannot be " + nb::repr(given[name]).c_str()).c_str());
  };
  take("chat", options.chat);
  take("system", options.system);
  take("thinking", options.thinking);
  take("tokens", options.tokens);
  take("temperature", options.temperature);
  take("top_k", options.top_k);
  take("top_p", options.top_p);
  take("min_p", options.min_p);
  take("repetition_penalty", options.repetition_penalty);
  take("seed", options.seed);
  take("batch", options.batch);
  take("device", options.device);
  take("experts_device", options.experts_device);
  take("precision", options.precision);
  take("quantize", options.quantize);
  take("threads", options.threads);
  return options;
}

using GivenPrompts = std::tuple<nb::bytes, std::vector<std::string>,
                                std::vector<std::vector<std::int64_t>>, std::vector<std::string>>;

// Nothing needs saving, so a Python exception simply unwinds the work.
void run_generation(const nb::bytes& model, const nb::dict& given, const GivenPrompts& all,
                    const nb::callable& on_reply, const nb::callable& on_message, bool shows_bars) {
  GenerateOptions options = generate_options_from(given);
  options.model = text_from(model);
  PythonCalls drawing;
  PythonBars bars(drawing, shows_bars);
  options.on_message = [&](std::string_view message) {
    bars.erase();
    const nb::gil_scoped_acquire held;
    on_message(bytes_from(message));
  };
  const auto& [file, records, ids, columns] = all;
  const Prompts prompts{text_from(file), records, ids, columns};
  const InterruptionScope on_signals([&] {
    const nb::gil_scoped_acquire held;
    drawing.raise_any();
    if (PyErr_CheckSignals() != 0) nb::raise_python_error();
    return false;
  });
  const nb::gil_scoped_release released;
  generate_replies(options, prompts, [&](const Reply& reply) {
    bars.erase();
    const nb::gil_scoped_acquire held;
    on_reply(bytes_from(reply.text), reply.ids, reply.has_ended, reply.reference);
  });
}

}  // namespace

void bind_generation(nb::module_& module) { module.def("generate", run_generation); }

}  // namespace turnout::bindings
