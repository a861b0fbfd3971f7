#pragma once

#include <nanobind/nanobind.h>

// turnout._core, the Python package's private module. python/turnout/_core.pyi describes it.

namespace turnout::bindings {

namespace nb = nanobind;

void bind_devices(nb::module_& module);
void bind_grouped_mm(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_routing(nb::module_& module);
void bind_training(nb::module_& module);

}  // namespace turnout::bindings
