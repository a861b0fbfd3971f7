// Why a plan does not fit in memory, and what would.

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "io/text.h"
#include "planner/fit.h"

namespace turnout {
namespace {

std::string setting_of(Axis axis) { return fmt::format("mesh.{}", name_of(axis)); }

// Tries ever larger changes, each on top of those before.
class RemedySearch {
 public:
  RemedySearch(const RunPlan& plan, Options options, const Resources& resources)
      : plan_(plan), options_(std::move(options)), resources_(resources) {
    options_.mesh = plan.layout().mesh;
  }

  std::string find() {
    const bool found = change_sharding() || change_schedule() || shrink_passes() || add_ranks();
    const std::string cutting =
        options_.max_len > options_.seq_len
            ? fmt::format(". The longest chat has {} tokens; a lower max_len cuts it",
                          options_.max_len)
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
  Index& mesh_size(Axis axis) { return options_.mesh.size(axis); }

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
        (attempt({{"sharding_fill", "default"}}, [&] { options_.sharding_fill = "default"; }) ||
         attempt({{"no [sharding] table", ""}}, [&] { options_.sharding.clear(); }))) {
      return true;
    }
    const Index spare = plan_.config().experts / plan_.config().top_k / mesh_size(Axis::expert);
    const Index factor = std::gcd(mesh_size(Axis::data), std::max<Index>(spare, 1));
    return (factor > 1 && move_from_data(Axis::expert, factor)) ||
           (mesh_size(Axis::data) > 1 && move_from_data(Axis::fsdp, mesh_size(Axis::data)));
  }

  bool change_schedule() {
    return (options_.overlap == true &&
            attempt({{"overlap", "false"}}, [&] { options_.overlap = false; })) ||
           (options_.pipeline_schedule != "1f1b" &&
            attempt({{"pipeline.schedule", "1f1b"}},
                    [&] { options_.pipeline_schedule = "1f1b"; })) ||
           (options_.pipeline_chunks > 1 &&
            attempt({{"pipeline.chunks", "1"}}, [&] { options_.pipeline_chunks = 1; }));
  }

  bool shrink_passes() {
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
      if (batch != options_.batch) {
        changes["batch"] = std::to_string(batch);
        changes["microbatch"] = std::to_string(options_.microbatch);
      }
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

}  // namespace

std::string explain_out_of_memory(const RunPlan& plan, const Options& options,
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

}  // namespace turnout
