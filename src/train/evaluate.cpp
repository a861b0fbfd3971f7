#include "train/evaluate.h"

#include <cmath>
#include "comm/collectives.h"
#include "core/error.h"
#include "planner/descriptions.h"
#include "run/rank_consistency.h"
#include "run/scored_run.h"
#include "run/trained_model.h"
#include "train/objectives/causal_lm.h"
#include "train/objectives/dpo.h"
#include "train/reference.h"

namespace turnout {
namespace {

// One process has no use for a training command's layout. MTP layers are not scored, and are loaded
// only for a [sharding] table that may name them.
GivenSettings for_scoring_on(Index ranks, GivenSettings given) {
  require(!given.data.training.empty() || !given.data.validation.empty(),
          "data is not set; name what to score, as in --data some.txt");
  if (ranks == 1) given.parallel = {};
  if (given.parallel.sharding.patterns.empty()) given.mtp_depth = 0;
  return given;
}

Inputs read_scored_inputs(const ScoringTarget& target, const Path& folder, ModelSource& source,
                          const Log& log) {
  const RunFacts run{.purpose = Purpose::score,
                     .rules = target.source_run ? target.source_run->rules : kLatestDataVersion};
  Inputs inputs = read_inputs(with_settings_of_run(folder, target.settings), source, run,
                              target.splits_data ? DataUse::split : DataUse::score_all, log);
  if (!target.splits_data) return inputs;
  const Dataset& data = *inputs.data;
  require(!target.source_run || data.validation_corpus() ||
              matches_fingerprint(target.source_run->fingerprints.at("data"), data.fingerprint()),
          "data: it no longer gives the tokens that the run in {} read, so what that held out is "
          "not known; restore it, or name other data",
          target.path.string());
  require(data.validation().count > 0, "data: it is too little to hold any out; name other data");
  log.info("scoring only what is held out of data");
  return inputs;
}

void require_same_inputs(Communicator& comm, const ModelSource& source, const Dataset& data) {
  if (comm.ranks() == 1) return;
  require_same_facts(comm, collectively(comm, "comparing the input", [&] {
                       const auto& scored = data.validation_corpus();
                       return std::map<std::string, std::string>{
                           {"model", source.fingerprint()},
                           {"data", scored ? scored->fingerprint().text() : data.fingerprint()}};
                     }));
}

std::optional<Losses> score_pairs(Engine& engine, const Scoring& scoring, double beta,
                                  ReferenceScores reference, const Log& log) {
  if (reference.sequences() == 0) {
    log.info("no DPO run left this model, so it is its own reference and all rewards are 0");
    if (!score_reference(engine, scoring, reference)) return std::nullopt;
  }
  return score(engine, scoring, Dpo(beta, reference));
}

}  // namespace

ScoringInputs read_scoring_inputs(const Settings& settings, const Log& log, Communicator& comm) {
  const ScoringTarget target = collectively(comm, "reading settings", [&] {
    const GivenSettings given = for_scoring_on(comm.ranks(), parse_settings(settings));
    comm.set_timeout(given.comm_timeout);
    return find_scoring_target(settings, given);
  });
  require_same_settings(comm, target.settings);
  const Path folder = trained_model_folder(target.path, comm);
  ModelSource source =
      collectively(comm, "reading the model", [&] { return open_trained(folder); });
  Inputs inputs = collectively(comm, "reading data",
                               [&] { return read_scored_inputs(target, folder, source, log); });
  inputs.preparation.reset();
  require_same_inputs(comm, source, *inputs.data);
  return {folder, target.settings, std::move(source), std::move(inputs)};
}

Evaluation evaluate(const Settings& settings, const Log& given_log, Communicator& comm) {
  const Log log = comm.is_rank0() ? given_log : Log();
  ScoringInputs scored = read_scoring_inputs(settings, log, comm);
  const Path& folder = scored.folder;
  const GivenSettings& given = scored.settings;
  ModelSource& source = scored.source;
  const Inputs& inputs = scored.inputs;
  const PlannerConfig& planner = inputs.settings.planner;
  const std::optional<double> beta = inputs.settings.loss.dpo_beta;
  // The reference goes first, so that two models are never held.
  const ReferenceScores reference =
      beta ? reference_of_model(folder, source, with_settings_of_run(folder, given), inputs, comm,
                                log)
           : ReferenceScores();
  const auto engine = load_engine(source, planner, comm, log);
  if (comm.ranks() > 1) log.info("layout: {}", describe_mesh(engine->layout()));
  const Scoring scoring{inputs.data->validation(), planner.microbatch, "scoring"};
  const auto losses = beta ? score_pairs(*engine, scoring, *beta, reference, log)
                           : score(*engine, scoring, CausalLm());
  require_routing_fitted(*engine);
  return collectively(comm, "scoring", [&] {
    if (!std::isfinite(losses->loss)) {
      throw std::runtime_error(folder.string() + ": the loss is not finite; its weights overflow");
    }
    require(losses->targets > 0, "the data has no token to predict; give longer files");
    return Evaluation{
        losses->loss, losses->targets, folder, {losses->metrics.begin(), losses->metrics.end()}};
  });
}

Evaluation evaluate(const Settings& settings,
                    const std::function<void(std::string_view)>& on_message) {
  Evaluation result;
  const std::thread::id caller = std::this_thread::get_id();
  on_run_ranks(settings, Purpose::score, [&](Communicator& comm) {
    Evaluation own = evaluate(settings, Log::of_lines(on_message), comm);
    if (std::this_thread::get_id() == caller) result = std::move(own);
  });
  return result;
}

}  // namespace turnout
