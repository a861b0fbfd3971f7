// Why a plan does not fit in memory, and what would.

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "io/text.h"
#include "planner/candidates.h"
#include "planner/costs.h"
#include "planner/fit.h"

namespace turnout {
namespace {

// The fullest rank's peak, but at least the limit, plus whatever the host lacks for the experts.
Index demand_of(const RunPlan& plan, const Resources& resources) {
  return std::max(plan.fullest().peak(), resources.memory_limit) +
         std::max<Index>(plan.host_bytes() - resources.host_limit, 0);
}

// Tries ever larger changes, each on top of those before.
class RemedySearch {
 public:
  RemedySearch(const RunPlan& plan, PlannerConfig config, const Resources& resources)
      : plan_(plan), choice_(choice_of(plan)), config_(std::move(config)), resources_(resources) {}

  std::string find() {
    const bool found = change_sharding() || change_schedule() || shrink_microbatches() ||
                       use_fewer_bits() || add_ranks();
    const std::string cutting =
        config_.max_len > config_.seq_len
            ? fmt::format(". The longest chat or pair has {} tokens; a lower max_len cuts it",
                          config_.max_len)
            : "";
    if (!found) return "use a smaller model or seq_len, or more memory" + cutting;
    std::vector<std::string> words;
    words.reserve(changes_.size());
    for (const auto& [name, value] : changes_)
      words.push_back(value.empty() ? name : fmt::format("{}={}", name, value));
    return fmt::format("it would fit with {}{}{}", fmt::join(words, " "),
                       resources_.ranks > plan_.layout().mesh.ranks()
                           ? fmt::format(" on {} ranks", resources_.ranks)
                           : "",
                       cutting);
  }

 private:
  Index& mesh_size(Axis axis) { return choice_.mesh.size(axis); }

  // Keeps a change only if it helps. Returns whether the run now fits.
  bool attempt(const std::map<std::string, std::string>& changes, FunctionRef<void()> apply) {
    const std::tuple before(choice_, config_, resources_);
    apply();
    try {
      const auto planned = plan_choice(choice_, config_, plan_.spec(), resources_);
      const Index bytes = demand_of(*planned, resources_);
      if (bytes < bytes_ || resources_.ranks > std::get<Resources>(before).ranks) {
        bytes_ = bytes;
        activations_ = planned->fullest().activations;
        for (const auto& [name, value] : changes) changes_[name] = value;
        return bytes <= resources_.memory_limit;
      }
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): then it is no remedy.
    }
    std::tie(choice_, config_, resources_) = before;
    return false;
  }

  // Expert parallelism costs less than FSDP, whose shards must be gathered. But once a rank has
  // fewer than top_k experts, more of it only makes the worst routing worse.
  bool can_spread_experts() { return spare_expert_factor() >= 2; }
  Index spare_expert_factor() {
    const ModelSpec& spec = plan_.spec();
    if (spec.moe_layer_count() == 0) return 1;
    return spec.moe.experts / spec.moe.top_k / mesh_size(Axis::expert);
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
    if (!config_.parallel.sharding.patterns.empty() &&
        (attempt({{"sharding_fill", "default"}},
                 [&] { config_.parallel.sharding.fills_from_default = true; }) ||
         attempt({{"no [sharding] table", ""}},
                 [&] { config_.parallel.sharding.patterns.clear(); }))) {
      return true;
    }
    const Index factor = std::gcd(mesh_size(Axis::data), std::max<Index>(spare_expert_factor(), 1));
    return (factor > 1 && move_from_data(Axis::expert, factor)) ||
           (mesh_size(Axis::data) > 1 && move_from_data(Axis::fsdp, mesh_size(Axis::data)));
  }

  bool change_schedule() {
    return (choice_.overlap && attempt({{"overlap", "false"}}, [&] { choice_.overlap = false; })) ||
           (choice_.zero_bubble &&
            attempt({{"pipeline.schedule", "1f1b"}}, [&] { choice_.zero_bubble = false; })) ||
           (choice_.chunks > 1 && config_.parallel.layers.empty() &&
            attempt({{"pipeline.chunks", "1"}}, [&] { choice_.chunks = 1; }));
  }

  bool shrink_microbatches() {
    const Index each = choice_.microbatch * plan_.shape().microbatches;
    for (Index size = choice_.microbatch; size > 1;) {
      size = largest_divisor(each, size / 2);
      if (attempt({{"microbatch", std::to_string(size)}}, [&] { choice_.microbatch = size; })) {
        return true;
      }
    }
    return attempt({{"remat.layers", "true"}}, [&] { choice_.remat.layers = true; });
  }

  // These cost accuracy or much speed, so the mildest set of them that fits is taken, or none.
  bool use_fewer_bits() {
    const bool may_move_experts = resources_.gpu && !resources_.experts_on_host &&
                                  config_.hardware.experts_device != ExpertsDevice::same;
    if (!fits_with(kQuantized4Bit, true, false) &&
        !(may_move_experts && fits_with(kQuantized4Bit, true, true))) {
      return false;
    }
    for (const bool moves_experts : {false, true}) {
      for (const auto& format :
           {plan_.spec().quantization.experts, {kQuantized8Bit}, {kQuantized4Bit}}) {
        for (const bool shrinks_moments : {false, true}) {
          if (!fits_with(format, shrinks_moments, moves_experts)) continue;
          if (moves_experts) changes_["experts_device"] = "cpu";
          if (shrinks_moments) changes_["optimizer.state"] = "8bit";
          if (format != plan_.spec().quantization.experts)
            changes_["quantize"] = name_of(format.value());
          return true;
        }
      }
    }
    return false;
  }

  bool fits_with(const std::optional<QuantFormat>& format, bool shrinks_moments,
                 bool moves_experts) const {
    ModelSpec spec = plan_.spec();
    PlannerConfig config = config_;
    Resources resources = resources_;
    if (config.may_quantize) spec.quantization.experts = format;
    if (shrinks_moments) config.moments = MomentType::quantized;
    resources.experts_on_host |= moves_experts;
    return resources.holds(*plan_choice(choice_, config, spec, resources));
  }

  // Sharding does nothing for a long sequence's activations.
  bool should_split_sequences() const {
    return 3 * activations_ > bytes_ &&
           2 * choice_.context <= fewest_heads(plan_.spec()).value_or(config_.seq_len);
  }

  bool add_ranks() {
    constexpr Index kMostDoublings = 12, kMostRanks = 1 << 15;
    for (int i = 0; i < kMostDoublings && resources_.ranks < kMostRanks; ++i) {
      const Index split = should_split_sequences() ? 2 : 1;
      const Axis axis = split == 1 && can_spread_experts() ? Axis::expert : Axis::fsdp;
      const Index unit = 2 / split * choice_.data_parallel_size() * choice_.microbatch;
      const Index fewest = fewest_microbatches(choice_.stages(), choice_.chunks, choice_.overlap);
      const Index batch = std::max(round_up(config_.batch, unit), fewest * unit);
      std::map<std::string, std::string> changes{
          {setting_of(axis), std::to_string(2 * mesh_size(axis))}};
      if (split > 1) changes["mesh.context"] = std::to_string(split * choice_.context);
      if (batch != config_.batch) {
        changes["batch"] = std::to_string(batch);
        changes["microbatch"] = std::to_string(choice_.microbatch);
      }
      const Index before = bytes_;
      const auto apply = [&] {
        mesh_size(axis) *= 2;
        choice_.context *= split;
        resources_.ranks *= 2;
        config_.batch = batch;
      };
      if (attempt(changes, apply)) return true;
      if (i > 1 && bytes_ > before - before / 50) break;
    }
    return false;
  }

  const RunPlan& plan_;
  LayoutChoice choice_;
  PlannerConfig config_;
  Resources resources_;
  Index bytes_ = demand_of(plan_, resources_);
  Index activations_ = plan_.fullest().activations;
  std::map<std::string, std::string> changes_;
};

}  // namespace

std::string explain_out_of_memory(const RunPlan& plan, const PlannerConfig& config,
                                  const Resources& resources) {
  if (resources.holds(plan)) return "";
  const bool is_host = plan.fullest().peak() <= resources.memory_limit;
  const RankMemory& memory =
      is_host ? *std::ranges::max_element(plan.host_ranks(), {}, &RankMemory::worst_case)
              : plan.fullest();
  std::vector<std::pair<Index, std::string_view>> kinds{
      {memory.weights, "weights"},         {memory.gradients, "gradients"},
      {memory.optimizer, "the optimiser"}, {memory.activations, "activations"},
      {memory.buffers, "buffers"},         {memory.process, "the process itself"}};
  std::ranges::sort(kinds, std::greater{});
  std::vector<std::string> largest;
  for (const auto& [bytes, kind] : std::span(kinds).first(3)) {
    largest.push_back(fmt::format("{} for {}", format_bytes(bytes), kind));
  }
  return fmt::format("this needs {}{}{} ({}), but {}; {}",
                     format_bytes(is_host ? memory.worst_case() : memory.peak()),
                     is_host ? " of the host's memory" : "",
                     resources.ranks > 1 ? " on a rank" : "", fmt::join(largest, ", "),
                     is_host ? fmt::format("there is {}", format_bytes(resources.host_limit))
                             : limit_of(config.hardware, resources),
                     RemedySearch(plan, config, resources).find());
}

}  // namespace turnout
