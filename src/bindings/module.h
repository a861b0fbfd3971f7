#pragma once

#include <nanobind/nanobind.h>

#include <string>

// turnout._core, the Python package's private module. python/turnout/_core.pyi describes it.

namespace turnout::bindings {

namespace nb = nanobind;

// Text crosses as bytes, because paths need not be UTF-8.
inline std::string text_from(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes bytes_from(std::string_view text) { return nb::bytes(text.data(), text.size()); }

void bind_devices(nb::module_& module);
void bind_grouped_mm(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_routing(nb::module_& module);
void bind_training(nb::module_& module);
void bind_generation(nb::module_& module);

}  // namespace turnout::bindings
