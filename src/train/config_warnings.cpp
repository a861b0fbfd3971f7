#include "train/config_warnings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace turnout {
namespace {

void warn_of_data(const Run& run, const Log& log) {
  const auto& validation = run.data->validation_corpus();
  if (!validation) return;
  std::set<std::string> validated;
  for (const TokenFile& file : validation->files()) validated.insert(file.fingerprint().whole);
  for (const Corpus& source : run.data->sources()) {
    const auto both = std::ranges::find_if(source.files(), [&](const TokenFile& file) {
      return file.size() > 0 && validated.contains(file.fingerprint().whole);
    });
    if (both != source.files().end())
      log.warning("{} is in both data and val_data", both->name.string());
  }
}

void warn_of_updates(const Run& run, const Log& log) {
  const auto is_frozen_bias = [](const Parameter& each) {
    return each.role == Role::balancing_bias && each.is_frozen;
  };
  if (run.settings.trainer.bias_rate > 0 &&
      std::ranges::any_of(run.engine->parameters().all(), is_frozen_bias)) {
    log.warning("freeze names the balancing bias, so router.bias_rate does not move it");
  }
  if (run.settings.lr.warmup > run.settings.trainer.steps) {
    log.warning("optimizer.warmup is longer than the run, which never reaches optimizer.lr");
  }
}

void warn_of_prediction_layers(const Run& run, const Log& log) {
  const Index stored = run.source.stored_mtp_depth();
  if (run.source.weights && stored < run.source.config.spec.mtp_depth) {
    log.info("multi-token prediction starts from random weights at depth {}", stored + 1);
  }
  if (run.record.given.contains("mtp.weight") && run.source.config.spec.mtp_depth == 0) {
    log.warning("mtp.weight does nothing without mtp.depth");
  }
}

void warn_of_router(const Run& run, const Log& log) {
  const RouterConfig& router = run.source.config.router;
  if (router.options.has_constant_weights()) {
    log.warning(
        "with one expert a token and norm_topk_prob, every route weight is 1, so the "
        "language loss cannot train the router; set router.normalize to false");
  }
  const auto given = router.settings.to_text();
  const bool drops = !std::isinf(router.options.training.capacity_factor);
  const bool drops_later = !std::isinf(router.options.evaluation.capacity_factor);
  for (const char* name : {"drop_policy", "min_capacity", "normalize_after_drop"}) {
    if (drops || drops_later || !given.contains(name)) continue;
    log.warning("router.{} does nothing, because no route is ever dropped", name);
  }
  if (given.contains("normalize_after_drop") && !router.options.training.normalize) {
    log.warning("router.normalize_after_drop does nothing without router.normalize");
  }
  const std::vector<std::string> foreign = router.unsupported_by_transformers();
  if (foreign.empty()) return;
  log.warning(
      "{} in transformers cannot express {}, so only turnout will load the saved "
      "model{}",
      run.source.config.family->name, fmt::join(foreign, ", "),
      foreign.size() == 1 && drops_later
          ? "; with router.eval_capacity_factor=inf, routes are dropped only in training and "
            "transformers loads it"
          : "");
}

}  // namespace

void log_config_warnings(const Run& run, const Log& log) {
  for (const std::string& each : run.source.config.departures) log.info("config.json: {}", each);
  warn_of_data(run, log);
  warn_of_updates(run, log);
  warn_of_prediction_layers(run, log);
  warn_of_router(run, log);
}

}  // namespace turnout
