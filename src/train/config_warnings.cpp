#include "train/config_warnings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace turnout {
namespace {

void warn_of_data(const Run& run, const Notify& notify) {
  const auto& validation = run.data.validation_corpus();
  if (!validation) return;
  std::set<std::string> validated;
  for (const TokenFile& file : validation->files()) validated.insert(file.fingerprint().whole);
  for (const Corpus& source : run.data.sources()) {
    const auto both = std::ranges::find_if(source.files(), [&](const TokenFile& file) {
      return file.size() > 0 && validated.contains(file.fingerprint().whole);
    });
    if (both != source.files().end())
      notify(fmt::format("warning: {} is in both data and val_data", both->name.string()));
  }
}

void warn_of_updates(const Run& run, const Notify& notify) {
  const auto is_frozen_bias = [](const Parameter& each) {
    return each.kind == ParameterKind::balancing_bias && each.is_frozen;
  };
  if (run.options.bias_rate > 0 &&
      std::ranges::any_of(run.engine->parameters().all(), is_frozen_bias)) {
    notify("warning: freeze names the balancing bias, so router.bias_rate does not move it");
  }
  if (run.options.optimizer.warmup > run.options.steps) {
    notify("warning: optimizer.warmup is longer than the run, which never reaches optimizer.lr");
  }
}

void warn_of_prediction_layers(const Run& run, const Notify& notify) {
  const Index stored = run.source.stored_mtp_depth();
  if (run.source.weights && stored < run.options.mtp_depth) {
    notify(
        fmt::format("multi-token prediction starts from random weights at depth {}", stored + 1));
  }
  if (run.record.given.contains("mtp.weight") && run.options.mtp_depth == 0) {
    notify("warning: mtp.weight does nothing without mtp.depth");
  }
}

void warn_of_router(const Run& run, const Notify& notify) {
  const RouterConfig& router = run.source.config.router;
  if (router.options.has_constant_weights()) {
    notify(
        "warning: with one expert a token and norm_topk_prob, every route weight is 1, so the "
        "language loss cannot train the router; set router.normalize to false");
  }
  const bool drops = !std::isinf(router.options.training.capacity_factor);
  const bool drops_later = !std::isinf(router.options.evaluation.capacity_factor);
  for (const char* name : {"drop_policy", "min_capacity", "normalize_after_drop"}) {
    if (drops || drops_later || !run.options.router.contains(name)) continue;
    notify(fmt::format("warning: router.{} does nothing, because no route is ever dropped", name));
  }
  if (run.options.router.contains("normalize_after_drop") && !router.options.training.normalize) {
    notify("warning: router.normalize_after_drop does nothing without router.normalize");
  }
  const std::vector<std::string> foreign = router.foreign_settings();
  if (foreign.empty()) return;
  notify(fmt::format(
      "warning: {} in transformers cannot express {}, so only turnout will load the saved "
      "model{}",
      run.source.config.family->name, fmt::join(foreign, ", "),
      foreign.size() == 1 && drops_later
          ? "; with router.eval_capacity_factor=inf, routes are dropped only in training and "
            "transformers loads it"
          : ""));
}

}  // namespace

void warn_of_oddities(const Run& run, const Notify& notify) {
  warn_of_data(run, notify);
  warn_of_updates(run, notify);
  warn_of_prediction_layers(run, notify);
  warn_of_router(run, notify);
}

}  // namespace turnout
