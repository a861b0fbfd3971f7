#include "bindings/module.h"

#include <nanobind/stl/string_view.h>

#include <cstring>

#include "backend/factory.h"
#include "turnout/turnout.h"

namespace turnout::bindings {
namespace {

// A message may quote a file's name or content, which need not be UTF-8.
void raise_as(PyObject* type, const std::exception& error) {
  const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
  PyErr_SetObject(type, nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "replace")).ptr());
}

void bind_errors(nb::module_& module) {
  PyObject* input_error = PyErr_NewExceptionWithDoc(
      "turnout.InputError", "Something that the caller supplied is wrong; the message names it.",
      PyExc_ValueError, nullptr);
  module.attr("InputError") = nb::handle(input_error);
  const auto translate = [](const std::exception_ptr& thrown, void* input_type) {
    try {
      std::rethrow_exception(thrown);
    } catch (const InputError& error) {
      raise_as(static_cast<PyObject*>(input_type), error);
    } catch (const nb::builtin_exception&) {
      throw;
    } catch (const std::runtime_error& error) {
      raise_as(PyExc_RuntimeError, error);
    }
  };
  nb::register_exception_translator(translate, input_error);
}

}  // namespace
}  // namespace turnout::bindings

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace turnout;
  module.def("version", version);
  module.def("share_threads_with", share_threads_with);
  bindings::bind_errors(module);
  bindings::bind_devices(module);
  bindings::bind_grouped_mm(module);
  bindings::bind_experts(module);
  bindings::bind_routing(module);
  bindings::bind_training(module);
  bindings::bind_generation(module);
}
