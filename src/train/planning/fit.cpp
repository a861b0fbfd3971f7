#include "train/planning/fit.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "comm/world.h"
#include "core/error.h"
#include "io/text.h"
#include "train/defaults.h"
#include "train/planning/arrange.h"

namespace turnout {
namespace {

// 2 if any routing fits, 1 if balanced routing does, else 0.
int fit_of(const RunPlan& plan, Index limit) {
  return plan.worst_case_bytes() <= limit ? 2 : plan.fullest().peak() <= limit ? 1 : 0;
}

std::string setting_of(Axis axis) {
  return fmt::format("mesh.{}", kAxisNames[static_cast<int>(axis)]);
}

// Tries ever larger changes, each on top of those before.
class RemedySearch {
 public:
  RemedySearch(const RunPlan& plan, Options options, const Resources& resources)
      : plan_(plan), options_(std::move(options)), resources_(resources) {
    options_.mesh = plan.layout().mesh;
  }

  std::string find() {
    const bool found = change_sharding() || shrink_passes() || add_ranks();
    if (!found) return "use a smaller model or seq_len, or more memory";
    std::vector<std::string> words;
    for (const auto& [name, value] : changes_) words.push_back(name + "=" + value);
    return fmt::format("it would fit with {}{}", fmt::join(words, " "),
                       resources_.ranks > plan_.layout().mesh.ranks()
                           ? fmt::format(" on {} ranks", resources_.ranks)
                           : "");
  }

 private:
  Index& mesh_size(Axis axis) { return options_.mesh.sizes[static_cast<int>(axis)]; }

  // Keeps a change only if it helps. Returns whether the run now fits.
  bool attempt(const std::map<std::string, std::string>& changes, FunctionRef<void()> apply) {
    const std::pair before(options_, resources_);
    apply();
    try {
      const Purpose purpose = plan_.shape().engine.purpose;
      const Index bytes = plan_run(options_, plan_.config(), purpose, resources_)->fullest().peak();
      if (bytes < bytes_ || resources_.ranks > before.second.ranks) {
        bytes_ = bytes;
        for (const auto& [name, value] : changes) changes_[name] = value;
        return bytes <= resources_.memory_limit;
      }
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): then it is no remedy.
    }
    std::tie(options_, resources_) = before;
    return false;
  }

  // Whole experts cost less than slices, which must be gathered, until the worst routing gets
  // worse.
  bool can_spread_experts() {
    return 2 * mesh_size(Axis::expert) * plan_.config().top_k <= plan_.config().experts;
  }

  bool move_from_data(Axis axis, Index factor) {
    const Index data = mesh_size(Axis::data) / factor, size = mesh_size(axis) * factor;
    return attempt({{"mesh.data", std::to_string(data)}, {setting_of(axis), std::to_string(size)}},
                   [&] {
                     mesh_size(Axis::data) = data;
                     mesh_size(axis) = size;
                   });
  }

  bool change_sharding() {
    if (!options_.sharding.empty() &&
        attempt({{"sharding_fill", "default"}}, [&] { options_.sharding_fill = "default"; })) {
      return true;
    }
    const Index spare = plan_.config().experts / plan_.config().top_k / mesh_size(Axis::expert);
    const Index factor = std::gcd(mesh_size(Axis::data), std::max<Index>(spare, 1));
    return (factor > 1 && move_from_data(Axis::expert, factor)) ||
           (mesh_size(Axis::data) > 1 && move_from_data(Axis::fsdp, mesh_size(Axis::data)));
  }

  bool shrink_passes() {
    if (options_.overlap == true &&
        attempt({{"overlap", "false"}}, [&] { options_.overlap = false; })) {
      return true;
    }
    const Index each = options_.microbatch * plan_.shape().microbatches;
    for (Index size = options_.microbatch; size > 1;) {
      size = largest_divisor(each, size / 2);
      if (attempt({{"microbatch", std::to_string(size)}}, [&] { options_.microbatch = size; })) {
        return true;
      }
    }
    return attempt({{"remat.layers", "true"}}, [&] { options_.remat.layers = true; });
  }

  bool add_ranks() {
    constexpr int kMostDoublings = 12;
    for (int i = 0; i < kMostDoublings; ++i) {
      const Axis axis = can_spread_experts() ? Axis::expert : Axis::fsdp;
      const Index unit = 2 * options_.mesh.size(batch_axes()) * options_.microbatch;
      const Index batch = round_up(options_.batch, unit);
      std::map<std::string, std::string> changes{
          {setting_of(axis), std::to_string(2 * mesh_size(axis))}};
      if (batch != options_.batch) changes["batch"] = std::to_string(batch);
      const Index before = bytes_;
      const auto apply = [&] {
        mesh_size(axis) *= 2;
        resources_.ranks *= 2;
        options_.batch = batch;
      };
      if (attempt(changes, apply)) return true;
      if (i > 1 && bytes_ > before - before / 50) break;
    }
    return false;
  }

  const RunPlan& plan_;
  Options options_;
  Resources resources_;
  Index bytes_ = plan_.fullest().peak();
  std::map<std::string, std::string> changes_;
};

std::string limit_of(const Options& options, const Resources& resources) {
  return fmt::format("{} {}",
                     options.memory_limit != kUnset ? "memory_limit is"
                     : resources.ranks > 1
                         ? "the default memory_limit, a rank's share of its machine, is"
                         : "the default memory_limit, all that the machine allows, is",
                     format_bytes(resources.memory_limit));
}

std::optional<std::string> warning_of_replicas(const RunPlan& plan) {
  constexpr Index kAlwaysLarge = Index{1} << 24;
  constexpr std::size_t kMostNamed = 3;
  const Index large = std::min(plan.parameters().count() / 100, kAlwaysLarge);
  std::vector<const Parameter*> left;
  std::vector<Index> bytes_on_stage(plan.layout().pipeline.stages);
  const EngineOptions& options = plan.shape().engine;
  const auto bytes_of = [&](const Parameter& parameter) {
    const Index gradient = options.purpose == Purpose::train ? 4 : 0;
    return parameter.shape.elements() * (size_of(parameter.dtype(options.precision)) + gradient);
  };
  for (const Parameter& parameter : plan.parameters().all()) {
    if (parameter.sharding.origin != Sharding::Origin::filled ||
        parameter.placement.replicas() == 1 || parameter.shape.elements() < large) {
      continue;
    }
    left.push_back(&parameter);
    bytes_on_stage[parameter.placement.stage()] += bytes_of(parameter);
  }
  if (left.empty()) return std::nullopt;
  std::ranges::stable_sort(left, std::greater{}, [&](const auto* each) { return bytes_of(*each); });
  std::vector<std::string> named;
  for (std::size_t i = 0; i < std::min(left.size(), kMostNamed); ++i) {
    named.push_back(fmt::format("{} ({})", left[i]->name, format_bytes(bytes_of(*left[i]))));
  }
  if (left.size() > kMostNamed)
    named.push_back(fmt::format("and {} more", left.size() - kMostNamed));
  return fmt::format(
      "warning: [sharding] leaves large tensors replicated, which costs a rank up to {}: {}; name "
      "them, or set sharding_fill=default",
      format_bytes(std::ranges::max(bytes_on_stage)), fmt::join(named, ", "));
}

Index ranks_without_experts(const RunPlan& plan) {
  Index most = 0;
  for (const Index layer : plan.outline().travelling) {
    const ExpertSplit split{layer, plan.config().experts,
                            plan.parameters().experts_per_rank(layer)};
    most = std::max(most, plan.layout().mesh.size(Axis::expert) - split.holders());
  }
  return most;
}

}  // namespace

Resources Resources::of(const Options& options, Communicator& comm) {
  comm.set_timeout(options.comm_timeout);
  const HostShare share = share_of_host(comm, default_thread_count());
  return {comm.ranks(), options.threads > 0 ? static_cast<int>(options.threads) : share.threads,
          options.memory_limit != kUnset ? options.memory_limit : share.memory_bytes};
}

std::shared_ptr<const RunPlan> plan_run(const Options& options, const ModelConfig& config,
                                        Purpose purpose, const Resources& resources) {
  RunShape shape{.engine = {purpose, options.precision, resources.threads, options.seq_len,
                            options.remat, arrange(options, config, resources.ranks)},
                 .microbatch = options.microbatch,
                 .data_bytes = resources.data_bytes};
  Layout& layout = shape.engine.layout;
  const auto plan_with = [&](bool overlap) {
    layout.pipeline.overlap = overlap;
    return std::make_shared<const RunPlan>(config, shape);
  };
  if (purpose != Purpose::train) return plan_with(false);
  shape.microbatches = count_microbatches(options, layout);
  if (options.overlap) return plan_with(*options.overlap);
  if (layout.mesh.size(Axis::expert) == 1 || shape.microbatches == 1 ||
      layout.pipeline.zero_bubble) {
    return plan_with(false);
  }
  auto paired = plan_with(true);
  const int fit = fit_of(*paired, resources.memory_limit);
  const bool helps = !paired->outline().travelling.empty();
  if (helps && fit == 2) return paired;
  auto plain = plan_with(false);
  return helps && fit == 1 && fit_of(*plain, resources.memory_limit) == 1 ? paired : plain;
}

std::string explain_misfit(const RunPlan& plan, const Options& options,
                           const Resources& resources) {
  const RankMemory& memory = plan.fullest();
  if (memory.peak() <= resources.memory_limit) return "";
  std::vector<std::pair<Index, std::string_view>> kinds{
      {memory.weights, "weights"},         {memory.gradients, "gradients"},
      {memory.optimizer, "the optimiser"}, {memory.activations, "activations"},
      {memory.buffers, "buffers"},         {memory.process, "the process itself"}};
  std::ranges::sort(kinds, std::greater{});
  std::vector<std::string> largest;
  for (const auto& [bytes, kind] : std::span(kinds).first(3)) {
    largest.push_back(fmt::format("{} for {}", format_bytes(bytes), kind));
  }
  return fmt::format("this needs {}{} ({}), but {}; {}", format_bytes(memory.peak()),
                     resources.ranks > 1 ? " on a rank" : "", fmt::join(largest, ", "),
                     limit_of(options, resources), RemedySearch(plan, options, resources).find());
}

std::vector<std::string> warnings_about(const RunPlan& plan, const Options& options,
                                        const Resources& resources) {
  std::vector<std::string> warnings;
  if (const auto warning = warning_of_replicas(plan)) warnings.push_back(*warning);
  if (const Index idle = ranks_without_experts(plan); idle > 0) {
    warnings.push_back(fmt::format(
        "warning: {} experts over mesh.expert={} leave {} of those ranks with none; a divisor of "
        "{} would share them evenly",
        plan.config().experts, plan.layout().mesh.size(Axis::expert), idle, plan.config().experts));
  }
  if (fit_of(plan, resources.memory_limit) == 1) {
    warnings.push_back(fmt::format(
        "warning: the worst routing would need {} on a rank, but {}; if routing comes to need more "
        "than that, the run saves and stops",
        format_bytes(plan.worst_case_bytes()), limit_of(options, resources)));
  }
  return warnings;
}

}  // namespace turnout
