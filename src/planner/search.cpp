#include "planner/search.h"

#include "core/error.h"
#include "planner/candidates.h"
#include "planner/estimate.h"
#include "planner/expert_copies.h"
#include "planner/unworkable.h"

namespace turnout {
namespace {

// A candidate of a lower preference is taken before any of a higher, whatever their speeds.
enum class Preference : std::uint8_t { as_before, same_bits, same_objective, other };

struct Candidate {
  LayoutChoice choice;
  Preference preference = Preference::other;
  double score = 0;  // Seconds, with a handicap.
  MemoryEstimate memory{};

  bool operator<(const Candidate& other) const {
    return std::tie(preference, score) < std::tie(other.preference, other.score);
  }
};

struct Finalist {
  Candidate candidate;
  RatedPlan rated;
};

Preference preference_of(const LayoutChoice& choice, const PlannerConfig& config) {
  if (is_as_before(choice, config)) {
    return choice.zero_bubble == config.before.value().zero_bubble ? Preference::as_before
                                                                   : Preference::same_bits;
  }
  return changes_objective(choice, config) ? Preference::other : Preference::same_objective;
}

// The forecast assumes that routing is balanced and that ranks keep in step. Each way of splitting
// a micro-batch loses when they do not, so it must promise a little more to be taken.
double handicap_of(const LayoutChoice& choice) {
  const auto unless_one = [](Index size, double factor) { return size > 1 ? factor : 1; };
  return unless_one(choice.mesh.size(Axis::expert), 1.02) * unless_one(choice.context, 1.02) *
         unless_one(choice.stages(), 1.02) * unless_one(choice.chunks, 1.01) *
         unless_one(choice.mesh.size(Axis::fsdp), 1.01) * (choice.zero_bubble ? 1.01 : 1);
}

bool has_same_mesh(const LayoutChoice& a, const LayoutChoice& b) {
  return a.mesh == b.mesh && a.context == b.context;
}

class Search {
 public:
  Search(const PlannerConfig& config, const ModelSpec& spec, const Resources& resources)
      : config_(config),
        spec_(spec),
        resources_(resources),
        speeds_(resources.speeds(config)),
        remats_(remat_choices(config, spec)),
        limit_(static_cast<double>(resources.memory_limit)) {}

  LayoutSearch run() {
    // A GPU gains from larger micro-batches than one process takes by default. A CPU does not.
    constexpr Index kGpuTokens = 16384;
    const Index usual_tokens = config_.microbatch * config_.longest_sequence();
    const CandidateLimits limits{
        resources_.ranks,
        resources_.gpu && resources_.ranks > 1 ? std::max(kGpuTokens, usual_tokens) : usual_tokens,
        resources_.experts_on_host && spec_.moe_layer_count() > 0};
    std::vector<LayoutChoice> layouts;
    for_each_candidate(config_, spec_, limits,
                       [&](const LayoutChoice& choice) { layouts.push_back(choice); });
    if (layouts.empty()) refuse_unworkable(config_, spec_, resources_.ranks);
    if (auto usual = usual_plan(layouts)) return {{with_expert_copies(std::move(*usual))}};

    estimator_.emplace(config_, spec_, resources_);
    for (const LayoutChoice& choice : layouts) add_candidates(choice);
    std::stable_sort(candidates_.begin(), candidates_.end());
    try_the_best();
    LayoutSearch search{.best = {}, .compared = std::ssize(layouts)};
    if (finalists_.empty()) {
      search.best.push_back(rate(plan(smallest_.value().choice)));
      return search;
    }
    std::ranges::stable_sort(finalists_, std::less{}, &Finalist::candidate);
    search.forgone = forgone_by(finalists_.front());
    constexpr Index kMostShown = 4;
    for (Finalist& finalist : finalists_) {
      const auto is_alike = [&](const RatedPlan& shown) {
        return has_same_mesh(choice_of(*shown.plan), finalist.candidate.choice);
      };
      if (std::ssize(search.best) < kMostShown && std::ranges::none_of(search.best, is_alike))
        search.best.push_back(std::move(finalist.rated));
    }
    search.best.front() = with_expert_copies(std::move(search.best.front()));
    return search;
  }

 private:
  std::shared_ptr<const RunPlan> plan(const LayoutChoice& choice) const {
    return plan_choice(choice, config_, spec_, resources_);
  }

  RatedPlan rate(const std::shared_ptr<const RunPlan>& planned) {
    if (config_.trains()) return {planned, forecast(*planned, speeds_)};
    RatedPlan rated{planned, {}};
    if (estimator_) rated.forecast.seconds = estimator_->seconds(choice_of(*planned));
    return rated;
  }

  // Copies take only memory that is left over. But they decide bits, so a resumed run keeps its
  // own even if it must recompute more. They do not change a forecast, whose routing is balanced.
  RatedPlan with_expert_copies(RatedPlan rated) {
    const RunPlan& plain = *rated.plan;
    if (!config_.trains() || !resources_.holds(plain)) return rated;
    LayoutChoice choice = choice_of(plain);
    if (is_as_before(choice, config_)) {
      choice.expert_copies = config_.before.value().expert_copies;
      choice.expert_copy_cost = config_.before.value().expert_copy_cost;
      if (choice.expert_copies == 0) return rated;
      for (const Remat& remat : remats_) {
        choice.remat = remat;
        if (const auto planned = plan(choice); resources_.holds(*planned)) return rate(planned);
      }
      return rated;
    }
    if (config_.parallel.expert_copies) return rated;
    choice.expert_copy_cost.reset();
    choice.expert_copies = default_expert_copies(plain, config_, resources_);
    if (choice.expert_copies == 0) return rated;
    const auto planned = plan(choice);
    const bool loses_worst_case = planned->worst_case_bytes() > resources_.memory_limit &&
                                  plain.worst_case_bytes() <= resources_.memory_limit;
    if (resources_.holds(*planned) && !is_tight(*planned) && !loses_worst_case)
      rated.plan = planned;
    return rated;
  }

  // Routing is never quite balanced, and a run that outgrows its memory must stop.
  bool is_tight(const RunPlan& planned) const {
    return planned.worst_case_bytes() > resources_.memory_limit &&
           static_cast<double>(planned.fullest().peak()) > 0.9 * limit_;
  }

  // One process has nothing to compare, if its usual micro-batch fits. Nor has a single layout.
  std::optional<RatedPlan> usual_plan(const std::vector<LayoutChoice>& layouts) {
    if (resources_.ranks > 1 && layouts.size() > 1) return std::nullopt;
    const auto usual = layouts.size() == 1 ? layouts.begin()
                                           : std::ranges::find(layouts, config_.microbatch,
                                                               &LayoutChoice::microbatch);
    if (usual == layouts.end()) return std::nullopt;
    LayoutChoice choice = *usual;
    choice.remat = remats_.front();
    const auto planned = plan(choice);
    const bool is_only = layouts.size() == 1 && remats_.size() == 1;
    return is_only || resources_.holds(*planned) ? std::optional(rate(planned)) : std::nullopt;
  }

  // The estimate knows only the default sharding, so under a table it rules nothing out. Nor may
  // its error cost a resumed run its layout.
  bool may_fit(const Candidate& candidate, double scale) const {
    return candidate.memory.state + scale * candidate.memory.working <= limit_ ||
           !config_.parallel.sharding.patterns.empty() ||
           candidate.preference <= Preference::same_bits;
  }

  // Adds the layout with each kind of recomputation, up to one that is sure to fit.
  void add_candidates(LayoutChoice choice) {
    for (const Remat& remat : remats_) {
      choice.remat = remat;
      Candidate candidate{choice, preference_of(choice, config_)};
      if (resources_.memory_limit != kNoLimit) candidate.memory = estimator_->memory(choice);
      if (!smallest_ || candidate.memory.total() < smallest_->memory.total()) smallest_ = candidate;
      if (!may_fit(candidate, kLeastScale)) continue;
      candidate.score = estimator_->seconds(choice) * handicap_of(choice);
      candidates_.push_back(candidate);
      if (2 * candidate.memory.total() <= limit_ && config_.parallel.sharding.patterns.empty())
        return;
    }
  }

  // Whether a finalist makes the candidate not worth its dry run.
  bool is_covered(const LayoutChoice& choice) const {
    constexpr Index kMostOfOneMesh = 3;
    Index of_mesh = 0;
    for (const Finalist& finalist : finalists_) {
      const LayoutChoice& known = finalist.candidate.choice;
      if (!has_same_mesh(known, choice)) continue;
      if (known.microbatch == choice.microbatch && known.remat != choice.remat) return true;
      ++of_mesh;
    }
    return of_mesh >= (is_large() ? 1 : kMostOfOneMesh);
  }

  // About the seconds that planning and simulating it takes: an engine for each stage, and its
  // actions. A clock would make the choice depend on the machine's load.
  static double effort_of(const RunPlan& planned) {
    std::size_t actions = 0;
    for (const Schedule& schedule : planned.schedules()) actions += schedule.size();
    const std::size_t tensors = planned.parameters().all().size();
    return 1e-5 * static_cast<double>(planned.schedules().size() * tensors) +
           5e-7 * static_cast<double>(actions);
  }

  // A large search can afford few dry runs, so it trusts the estimates more.
  bool is_large() const { return spec_.blocks() * resources_.ranks > 1024; }

  // Dry-runs the candidates in order. One that does not fit corrects the later estimates.
  void try_the_best() {
    const Index most_finalists = is_large() ? 4 : 10;
    constexpr double kMostEffort = 0.6;
    double scale = is_large() ? 1 : kLeastScale, effort = 0;
    for (Index trials = 0; Candidate candidate : candidates_) {
      if (std::ssize(finalists_) == most_finalists) return;
      if (trials >= (finalists_.empty() ? 8 : 2) * most_finalists) return;
      if (!finalists_.empty() &&
          (effort > kMostEffort || candidate.preference > finalists_.front().candidate.preference))
        return;
      if (!may_fit(candidate, scale) || is_covered(candidate.choice)) continue;
      ++trials;
      const auto planned = plan(candidate.choice);
      effort += effort_of(*planned);
      const auto peak = static_cast<double>(planned->fullest().peak());
      if (!resources_.holds(*planned)) {
        if (is_large() && peak > limit_)
          scale = std::min((peak - candidate.memory.state) / candidate.memory.working, 1.5);
        continue;
      }
      RatedPlan rated = rate(planned);
      candidate.score =
          rated.forecast.seconds * handicap_of(candidate.choice) * (is_tight(*planned) ? 1.1 : 1);
      finalists_.push_back({candidate, std::move(rated)});
    }
  }

  // The closed form can be off by a factor for a pipeline of few micro-batches, so the figure that
  // the user is told is simulated.
  std::optional<LayoutSearch::Forgone> forgone_by(const Finalist& taken) {
    if (taken.candidate.preference != Preference::same_objective) return std::nullopt;
    const auto other = std::ranges::find_if(candidates_, [&](const Candidate& each) {
      return each.preference == Preference::other && may_fit(each, 1);
    });
    if (other == candidates_.end() || other->score >= estimator_->seconds(taken.candidate.choice))
      return std::nullopt;
    const auto planned = plan(other->choice);
    if (!resources_.holds(*planned)) return std::nullopt;
    return {
        {other->choice.microbatch, taken.rated.forecast.seconds / rate(planned).forecast.seconds}};
  }

  // Working memory is taken to be at least this share of its estimate.
  static constexpr double kLeastScale = 0.7;

  const PlannerConfig& config_;
  const ModelSpec& spec_;
  const Resources& resources_;
  Speeds speeds_;
  std::vector<Remat> remats_;
  double limit_;
  std::optional<Estimator> estimator_;
  std::vector<Candidate> candidates_;
  std::optional<Candidate> smallest_;
  std::vector<Finalist> finalists_;
};

}  // namespace

bool is_as_before(const LayoutChoice& choice, const PlannerConfig& config) {
  const std::optional<LayoutChoice>& before = config.before;
  return before && has_same_mesh(choice, *before) && choice.chunks == before->chunks &&
         choice.microbatch == before->microbatch;
}

bool changes_objective(const LayoutChoice& choice, const PlannerConfig& config) {
  return config.objective_follows_microbatch && choice.microbatch != config.microbatch;
}

LayoutSearch search_layouts(const PlannerConfig& config, const ModelSpec& spec,
                            const Resources& resources) {
  require(spec.mtp_depth < config.seq_len,
          "mtp.depth is {}, which looks past the end of every sequence; keep it below seq_len",
          spec.mtp_depth);
  config.parallel.fewest_ranks();  // Refuses a mesh whose size would overflow in the search.
  return Search(config, spec, resources).run();
}

std::shared_ptr<const RunPlan> plan_run(const PlannerConfig& config, const ModelSpec& spec,
                                        const Resources& resources) {
  return search_layouts(config, spec, resources).best.front().plan;
}

}  // namespace turnout
