#pragma once

#include <exception>

#include "bindings/module.h"

namespace turnout::bindings {

/// Calls Python from work that has released the GIL. The first Python exception is held back, so
/// that a run can save and stop before it is raised.
class PythonCalls {
 public:
  template <class Call>
  void attempt(const Call& call) {
    const nb::gil_scoped_acquire held;
    try {
      call();
    } catch (const nb::python_error&) {
      if (!error_) error_ = std::current_exception();
    }
  }
  bool has_failed() const { return error_ != nullptr; }
  void raise_any() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

}  // namespace turnout::bindings
