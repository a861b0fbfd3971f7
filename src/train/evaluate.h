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

/// `turnout::evaluate`, on these ranks.
Evaluation evaluate(const Settings& settings, const Log& given_log, Communicator& comm);

}  // namespace turnout
