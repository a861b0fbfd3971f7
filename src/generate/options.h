#pragma once

#include "generate/sampling.h"
#include "io/json.h"
#include "settings/given.h"

// From GenerateOptions to the settings and the sampling that they stand for.

namespace turnout {

struct DecodingConfig {
  SamplingConfig sampling{};
  Index tokens = 0;
  std::uint64_t seed = 0;
};

/// Refuses bad values, before any model is opened.
GivenSettings settings_of(const GenerateOptions& options);
PromptForm form_of(const GenerateOptions& options);
/// What was not given comes from `models_own`, which is generation_config.json.
DecodingConfig resolve_decoding(const GenerateOptions& options, const Json& models_own);

}  // namespace turnout
