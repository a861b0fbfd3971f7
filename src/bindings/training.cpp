#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings/module.h"
#include "bindings/python_bars.h"
#include "io/python_helper.h"
#include "settings/given.h"
#include "settings/table.h"
#include "settings/unknown_names.h"
#include "train/progress_lines.h"

namespace turnout::bindings {
namespace {

nb::dict fields_of(const StepReport& report) {
  nb::dict fields;
  fields["step"] = report.step;
  fields["steps"] = report.steps;
  fields["loss"] = report.loss;
  fields["aux_loss"] = report.aux_loss;
  fields["grad_norm"] = report.grad_norm;
  fields["lr"] = report.lr;
  fields["tokens_per_s"] = report.tokens_per_s;
  fields["seconds_left"] = report.seconds_left;
  fields["val_loss"] = report.val_loss;
  fields["metrics"] = nb::module_::import_("json").attr("loads")(bytes_from(report.metrics_json));
  return fields;
}

nb::tuple run_training(const nb::bytes& run_file,
                       const std::vector<std::pair<nb::bytes, nb::bytes>>& given,
                       const nb::callable& on_step, const nb::callable& on_message,
                       const nb::callable& should_stop, const nb::callable& is_signalled,
                       bool shows_bars) {
  Settings settings;
  for (const auto& [name, value] : given) settings.emplace(text_from(name), text_from(value));
  settings = settings_over_file(text_from(run_file), settings);

  PythonCalls python;
  PythonBars bars(python, shows_bars);
  ProgressLines progress;
  TrainCallbacks callbacks;
  callbacks.on_step = [&](const StepReport& report) {
    const auto line = progress.after(report);
    bars.erase();
    python.attempt([&] { on_step(fields_of(report), bytes_from(line ? line->text : "")); });
  };
  callbacks.on_log = [&](LogLevel level, std::string_view message) {
    bars.erase();
    python.attempt(
        [&] { on_message(bytes_from(with_level(level, message)), level == LogLevel::warning); });
  };
  const auto asking = [&](const nb::callable& question) {
    return [&python, &question] {
      bool is_asked = false;
      python.attempt([&] {
        if (PyErr_CheckSignals() != 0) nb::raise_python_error();
        is_asked = question().is(Py_True);
      });
      return is_asked;
    };
  };
  callbacks.should_stop = [&] { return asking(should_stop)() || python.has_failed(); };
  callbacks.should_cancel = [&] { return asking(is_signalled)() || python.has_failed(); };
  const TrainResult result = [&] {
    const nb::gil_scoped_release released;
    return train(settings, callbacks);
  }();
  python.raise_any();
  return nb::make_tuple(result.finished, result.step, bytes_from(result.model.string()));
}

}  // namespace

void bind_training(nb::module_& module) {
  module.def("train", run_training);
  module.def("require_settings", [](const std::vector<nb::bytes>& given) {
    std::vector<std::string> names;
    names.reserve(given.size());
    for (const nb::bytes& name : given) names.push_back(canonical_name(text_from(name)));
    require_settings(names, "");
  });
  module.def("prefer_python", [](const nb::bytes& python, const nb::bytes& folder) {
    PythonHelper::prefer(text_from(python), text_from(folder));
  });
}

}  // namespace turnout::bindings
