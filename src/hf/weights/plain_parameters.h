#pragma once

#include "model/model.h"

namespace turnout {

/// A model's own parameters, for their names and shapes. They have no place and no memory, and
/// none is adapted, frozen or quantised, whatever the spec says of a run.
class PlainParameters : public Parameters {
 public:
  explicit PlainParameters(ModelSpec spec) {
    spec.finetune = {};
    spec.quantization = {};
    const Model declares(*this, spec);
  }
};

}  // namespace turnout
