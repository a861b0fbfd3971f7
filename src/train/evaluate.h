#pragma once

#include "run/inputs.h"

namespace turnout {

/// What `evaluate` scores. The sequences are `inputs.data->validation()`.
struct ScoringInputs {
  Path folder;
  GivenSettings settings;
  ModelSource source;
  Inputs inputs;
};

/// Collective.
ScoringInputs read_scoring_inputs(const Settings& settings, const Log& log, Communicator& comm);

}  // namespace turnout
