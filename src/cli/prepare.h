#pragma once

#include "core/integers.h"
#include "core/log.h"
#include "turnout/turnout.h"

// What `turnout prepare` does.

namespace turnout {

struct PrepareRequest {
  Index samples = 0;     // How many to show.
  std::string folder{};  // For copies of the prepared files.
  bool colours = false;
  std::function<void(std::string_view)>
      show{};  // Gets each sample, in which only its colours are control codes.
};

/// Takes a training command's settings. Tokenises its data, and says what a run would make of it.
void prepare_data(const Settings& settings, const PrepareRequest& request, const Log& log);

}  // namespace turnout
