#include "generate/options.h"

#include <cmath>

#include "core/error.h"

namespace turnout {

GivenSettings settings_of(const GenerateOptions& options) {
  resolve_decoding(options, Json::object());
  require(options.threads >= 0 && options.threads <= kMostThreads,
          "threads is '{}'; it must be a whole number from 0 to {}", options.threads, kMostThreads);
  constexpr Index kMostSequences = 1024;
  require(options.batch >= 1 && options.batch <= kMostSequences,
          "batch is '{}'; it must be a whole number from 1 to {}", options.batch, kMostSequences);
  Settings named{{"precision", options.precision},
                 {"device", options.device},
                 {"experts_device", options.experts_device}};
  if (!options.quantize.empty()) named.emplace("quantize", options.quantize);
  GivenSettings settings = parse_settings(named);
  settings.hardware.threads = options.threads;
  settings.batch = options.batch;
  return settings;
}

PromptForm form_of(const GenerateOptions& options) {
  return {options.chat || !options.system.empty(), options.system, options.thinking};
}

DecodingConfig resolve_decoding(const GenerateOptions& options, const Json& models_own) {
  struct Bounds {
    double least, most;
    const char* text;
  };
  const auto decide = [&](const char* name, const char* key, double given, double otherwise,
                          const Bounds& bounds) {
    const auto suits = [&](double value) { return value >= bounds.least && value <= bounds.most; };
    if (!std::isnan(given)) {
      require(suits(given), "{} must be {}", name, bounds.text);
      return given;
    }
    const Json own = models_own.value(key, Json());
    require(own.is_null() || (own.is_number() && suits(own)),
            "generation_config.json: {} must be {}; fix it, or give {}", key, bounds.text, name);
    return own.is_null() ? otherwise : own.get<double>();
  };
  const auto whole = [&](const char* name, const char* key, Index given, double otherwise) {
    const double value = given == kModelsOwn ? NAN : static_cast<double>(given);
    return static_cast<Index>(decide(name, key, value, otherwise, {0, 0x1p40, "from 0 to 2^40"}));
  };
  const Bounds fraction{0, 1, "from 0 to 1"};
  const bool is_greedy =
      std::isnan(options.temperature) && models_own.value("do_sample", Json()) == false;
  // Servers take a top_k of -1 for none, and some models are published with that.
  const bool keeps_all = options.top_k == kModelsOwn && models_own.value("top_k", Json()) == -1;
  return {.sampling = {.repetition_penalty =
                           decide("repetition_penalty", "repetition_penalty",
                                  options.repetition_penalty, 1, {0.01, 100, "from 0.01 to 100"}),
                       .temperature =
                           decide("temperature", "temperature", is_greedy ? 0 : options.temperature,
                                  0.8, {0, std::numeric_limits<double>::max(), "0 or more"}),
                       .top_k = whole("top_k", "top_k", keeps_all ? 0 : options.top_k, 40),
                       .top_p = decide("top_p", "top_p", options.top_p, 1, fraction),
                       .min_p = decide("min_p", "min_p", options.min_p, 0, fraction)},
          .tokens = whole("tokens", "max_new_tokens", options.tokens, 256),
          .seed = options.seed};
}

}  // namespace turnout
