#include "bindings/python_bars.h"

#include "comm/launcher.h"

namespace turnout::bindings {

PythonBars::PythonBars(PythonCalls& python, bool is_wanted) {
  const auto launch = find_launch();
  const nb::object stream = nb::module_::import_("sys").attr("stderr");
  if (!is_wanted || stream.is_none() || (launch && launch->rank > 0)) return;
  ProgressDisplay::Output output{[&python](std::string_view text) {
    python.attempt([&] {
      const nb::object decoded =
          nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace");
      nb::module_::import_("builtins")
          .attr("print")(decoded, nb::arg("end") = "", nb::arg("flush") = true,
                         nb::arg("file") = nb::module_::import_("sys").attr("stderr"));
    });
  }};
  // People replace sys.stderr with objects that can only write and flush.
  if (!launch && nb::hasattr(stream, "isatty") && stream.attr("isatty")().is(Py_True))
    output.columns = terminal_columns;
  display_.emplace(std::move(output));
}

}  // namespace turnout::bindings
