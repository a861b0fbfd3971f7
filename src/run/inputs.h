#pragma once

#include "data/token_sources.h"
#include "settings/resolve.h"

namespace turnout {

/// A command's settings, resolved against its model and its data.
struct Inputs {
  ResolvedSettings settings;
  std::shared_ptr<const Dataset> data;
  std::unique_ptr<Preparation> preparation;  // It borrows the model, and has its tokenizer.
};

/// Whether `data` is split as a training run splits it, or all the named files are scored.
enum class DataUse : std::uint8_t { split, score_all };

/// Tokenises the data, and resolves the settings. `model` gets the chat template and the config
/// that they ask for.
Inputs read_inputs(const GivenSettings& given, ModelSource& model, RunFacts run, DataUse use,
                   const Log& log);

}  // namespace turnout
