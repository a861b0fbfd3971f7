#include "train/reference.h"

#include <algorithm>
#include <cmath>

#include "comm/collectives.h"
#include "core/error.h"
#include "io/format_version.h"
#include "run/origin.h"
#include "run/scored_run.h"
#include "run/trained_model.h"
#include "train/objectives/dpo.h"

namespace turnout {
namespace {

std::uint64_t hash_of_run(const RunRecord& record) {
  Checksum checksum;
  for (const auto* map : {&record.values, &record.fingerprints}) {
    for (const auto& [name, value] : *map) checksum.add(name).add(value);
  }
  return checksum.value();
}

// For scores that can be computed again.
std::optional<ReferenceScores> scores_if_intact(const Path& folder) {
  if (!std::filesystem::exists(folder / ReferenceScores::kFile)) return std::nullopt;
  try {
    return ReferenceScores::read(folder / ReferenceScores::kFile);
  } catch (const NewerFormat&) {
    throw;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

bool has_every_reply(const ReferenceScores& scores, const Sequences& sequences) {
  for (Index sequence = 0; sequence < sequences.count; ++sequence) {
    TokenBatch batch;
    sequences.append(sequence, batch);
    for (const std::uint64_t reply : reply_hashes(batch)) {
      if (!scores.find(reply)) return false;
    }
  }
  return true;
}

// Scores in another precision would pass their rounding off as rewards.
std::optional<ReferenceScores> reusable_scores(const SourceRun& run, const Inputs& inputs) {
  for (const char* name : {"precision", "quantize"}) {
    const auto own = run.record.values.find(name);
    if (own == run.record.values.end() || own->second != inputs.settings.values.at(name))
      return std::nullopt;
  }
  auto scores = scores_if_intact(run.folder);
  return scores && has_every_reply(*scores, inputs.data->validation()) ? scores : std::nullopt;
}

ModelSource without_adapter(const Path& folder) {
  ModelSource base = open_trained(folder);
  base.adapter.reset();
  base.config.spec.finetune = {};
  return base;
}

// An adapter knows where its base is now, which the run's record may not.
ModelSource start_of_run(const RunRecord& record, const Path& folder, bool is_adapter) {
  const auto is_it = [&](const ModelSource& model) {
    return model.weights && model.fingerprint() == record.fingerprints.at(kReferenceKey);
  };
  if (is_adapter) {
    if (ModelSource base = without_adapter(folder); is_it(base)) return base;
  }
  const bool has_from = record.fingerprints.contains("from");
  require(record.began_trained,
          "DPO's reference was this run's random start, which is not kept; score the run's own "
          "pairs in its own precision");
  const std::string& name = has_from ? record.fingerprints.at("from")
                            : record.fingerprints.contains(kStartKey)
                                ? record.fingerprints.at(kStartKey)
                                : record.values.at("model");
  std::string cause = "it does not hold the weights that the run began with";
  try {
    ModelSource start = ModelSource::open(has_from ? Checkpoint::locate(name).string() : name);
    if (is_it(start)) return start;
  } catch (const InputError& error) {
    cause = error.what();
  }
  refuse(
      "DPO's reference, {}, is needed to score these pairs; restore it, or score the run's own in "
      "its own precision ({})",
      name, cause);
}

}  // namespace

ReferenceScores stored_reference(const RunFolder& folder, const RunRecord& record) {
  if (folder.resumed())
    return ReferenceScores::read(folder.resumed()->folder / ReferenceScores::kFile);
  const std::uint64_t origin = hash_of_run(record);
  const auto earlier = scores_if_intact(folder.path());
  return earlier && earlier->origin() == origin ? *earlier : ReferenceScores(origin);
}

bool score_reference(Engine& engine, const Scoring& scoring, ReferenceScores& scores) {
  if (scores.sequences() >= scoring.sequences.count) return true;
  std::vector<ReferenceScores::Entry> own;
  const Index end =
      read_token_losses(engine, scoring, scores.sequences(),
                        [&](const TokenBatch& batch, std::span<const float> losses) {
                          std::ranges::copy(reply_scores(batch, losses), std::back_inserter(own));
                        });
  if (engine.oom_bytes() > 0) return false;
  collectively(engine.comm(), scoring.task, [&] {
    if (!std::ranges::all_of(own,
                             [](const auto& each) { return std::isfinite(each.log_probability); }))
      throw std::runtime_error("the reference model's loss is not finite; its weights overflow");
  });
  scores.add(engine.comm(), own, end);
  return end == scoring.sequences.count;
}

bool complete_reference(Run& run, Stops& stops) {
  constexpr double kSecondsBetweenSaves = 600;
  if (!run.reference || run.position.step > 0) return true;
  Engine& engine = *run.engine;
  for (bool is_whole = false; !is_whole;) {
    const double save_at = now() + kSecondsBetweenSaves;
    const auto pauses = [&] {
      return stops.any([&] { return stops.must_stop() || now() > save_at; });
    };
    is_whole = score_reference(
        engine,
        {run.data->all_sequences(), run.settings.planner.microbatch, kReferenceTask, pauses},
        *run.reference);
    run.save_reference();
    if (!is_whole && (engine.oom_bytes() > 0 || stops.any([&] { return stops.must_stop(); })))
      return false;
  }
  return true;
}

ReferenceScores reference_of_model(const Path& folder, const ModelSource& model,
                                   const GivenSettings& given, const Inputs& inputs,
                                   Communicator& comm, const Log& log) {
  ReferenceScores scores;
  const auto reference = collectively(comm, "finding the reference", [&] {
    std::optional<ModelSource> found;
    const auto run = run_that_left(folder);
    if (run && run->record.fingerprints.contains(kReferenceKey)) {
      if (auto stored = reusable_scores(*run, inputs)) {
        scores = std::move(*stored);
      } else {
        found.emplace(start_of_run(run->record, folder, model.has_lora()));
      }
    } else if (model.has_lora()) {
      log.info("no DPO run's folder holds this adapter, so the reference is its base");
      found.emplace(without_adapter(folder));
    }
    if (found) found->set_config(resolve(given, *found, {.purpose = Purpose::score}).model);
    return found;
  });
  if (!reference) return scores;
  const PlannerConfig& planner = inputs.settings.planner;
  const auto engine = load_engine(*reference, planner, comm, log);
  score_reference(*engine, {inputs.data->validation(), planner.microbatch, kReferenceTask}, scores);
  require_routing_fitted(*engine);
  return scores;
}

}  // namespace turnout
