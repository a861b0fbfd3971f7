#include "planner/unworkable.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "core/plural.h"
#include "planner/candidates.h"
#include "planner/costs.h"

namespace turnout {
namespace {

// Settings and a number of ranks that do not go together. What is open has its plainest value,
// and an open data axis takes the ranks that the others leave.
struct Request {
  const ModelSpec* spec;
  Mesh axes;
  Index context, chunks;
  std::vector<Index> layers;
  std::optional<bool> overlap;
  Index batch, microbatch, ranks;
  bool zero_bubble, is_data_open, is_microbatch_open, trains;

  Index stages() const { return axes.size(Axis::stage); }
  Index parts() const { return stages() * chunks; }
  Index data_parallel_size() const { return ranks / stages() / context; }
  Index fewest_microbatches() const {
    return turnout::fewest_microbatches(stages(), chunks, overlap == true);
  }
  Index most_context() const { return fewest_heads(*spec).value_or(context); }

  // The nearest number to `ranks` that the mesh can have.
  Index mesh_ranks() const {
    const Index fewest = fewest_ranks_for(axes, context);
    if (is_data_open) return std::max<Index>(ranks / fewest, 1) * fewest;
    return ranks % fewest == 0 && context % (ranks / axes.ranks()) == 0 ? ranks : fewest;
  }

  // The settings that mending may change, as text.
  std::vector<std::pair<std::string, std::string>> settings() const {
    std::vector<std::pair<std::string, std::string>> all{
        {"batch", std::to_string(batch)}, {"microbatch", std::to_string(microbatch)}};
    for (const Axis axis : kAxes)
      all.emplace_back(setting_of(axis), std::to_string(axes.size(axis)));
    all.emplace_back("mesh.context", std::to_string(context));
    all.emplace_back("pipeline.chunks", std::to_string(chunks));
    all.emplace_back("pipeline.layers",
                     layers.empty() ? "auto" : fmt::format("{}", fmt::join(layers, ",")));
    all.emplace_back("overlap", overlap ? fmt::format("{}", *overlap) : "auto");
    return all;
  }

  // These two return nothing if there is no problem.
  std::string mesh_problem() const {
    const std::string depth = plural(spec->layer_count(), "layer");
    if (stages() > most_parts(*spec, 1))
      return fmt::format("mesh.stage is {}, but the model has only {}", stages(), depth);
    if (context > most_context()) {
      return fmt::format("mesh.context is {}, but an attention layer has only {} to share out",
                         context, plural(most_context(), "query head"));
    }
    if (mesh_ranks() != ranks) {
      Request least = *this;
      least.ranks = 1;
      const std::string with_context =
          fmt::format("{}context={}", axes.ranks() > 1 ? axes.to_string() + " " : "", context);
      return fmt::format(
          "the mesh {} needs {}{}, not {}", context > 1 ? with_context : axes.to_string(),
          is_data_open ? "a multiple of " : "", plural(least.mesh_ranks(), "rank"), ranks);
    }
    if (stages() == 1 && chunks > 1) return "pipeline.chunks needs a mesh.stage above 1";
    if (parts() > most_parts(*spec, chunks)) {
      return fmt::format("pipeline.chunks is {}, which makes {} parts of only {}", chunks, parts(),
                         depth);
    }
    if (zero_bubble && (chunks > 1 || overlap == true)) {
      return fmt::format("pipeline.schedule=zero_bubble does not go with {}",
                         chunks > 1 ? "pipeline.chunks" : "overlap");
    }
    if (layers_add_up(layers, parts(), *spec)) return "";
    return fmt::format(
        "pipeline.layers needs {}, one for each chunk of each stage, with a sum of the model's {}",
        plural(parts(), "number"), depth);
  }

  std::string batch_problem() const {
    const Index unit = data_parallel_size() * microbatch;
    const std::string on_ranks =
        data_parallel_size() > 1 ? fmt::format(" on each of {} ranks", data_parallel_size()) : "";
    if (!trains) return "";
    if (batch % unit != 0 && is_microbatch_open) {
      return fmt::format("no layout shares a batch of {} and {} among {} ranks", batch,
                         plural(spec->layer_count(), "layer"), ranks);
    }
    if (batch % unit != 0) {
      return fmt::format("microbatch is {}{}, which does not divide the batch of {}", microbatch,
                         on_ranks, batch);
    }
    if (batch / unit >= fewest_microbatches()) return "";
    return fmt::format(
        "{} needs at least {} micro-batches{}, but batch={} and microbatch={} give {}",
        chunks > 1 ? "pipeline.chunks" : "overlap", fewest_microbatches(), on_ranks, batch,
        microbatch, batch / unit);
  }

  void mend_mesh(bool keeps_ranks) {
    axes.size(Axis::stage) = std::min(stages(), most_parts(*spec, 1));
    context = std::min(context, most_context());
    if (keeps_ranks) {
      Index left = ranks;
      for (const Axis axis : {Axis::expert, Axis::stage, Axis::fsdp})
        left /= axes.size(axis) = largest_divisor(left, axes.size(axis));
      if (!is_data_open) axes.size(Axis::data) = left;
      context = largest_divisor(ranks / stages(), context);
    }
    ranks = mesh_ranks();
    chunks = stages() == 1 || zero_bubble
                 ? 1
                 : std::clamp<Index>(spec->layer_count() / stages(), 1, chunks);
    if (zero_bubble && overlap == true) overlap = false;
    if (!layers_add_up(layers, parts(), *spec)) layers.clear();
  }

  void mend_batch(bool keeps_batch) {
    if (batch_problem().empty()) return;
    const Index each = batch / data_parallel_size();
    const Index unit = data_parallel_size() * microbatch;
    if (keeps_batch && batch % data_parallel_size() == 0 && each >= fewest_microbatches()) {
      microbatch = largest_divisor(each, std::min(microbatch, each / fewest_microbatches()));
    } else {
      batch = std::max(round_up(batch, unit), fewest_microbatches() * unit);
    }
  }
};

// The fewest changes of settings that make a request work, as text.
std::string suggested_changes(const Request& given, bool keeps_ranks, bool keeps_batch) {
  Request near = given;
  near.mend_mesh(keeps_ranks);
  near.mend_batch(keeps_batch);
  expect(near.mesh_problem().empty() && near.batch_problem().empty());
  const auto before = given.settings(), after = near.settings();
  std::vector<std::string> words;
  for (std::size_t i = 0; i < after.size(); ++i) {
    if (after[i] != before[i])
      words.push_back(fmt::format("{}={}", after[i].first, after[i].second));
  }
  if (near.ranks != given.ranks) words.push_back(fmt::format("under 'mpirun -np {}'", near.ranks));
  return fmt::format("{}", fmt::join(words, " "));
}

// The most ranks, of fewer than `ranks`, that the settings can occupy as they are.
std::optional<Index> fewer_ranks(const PlannerConfig& config, const ModelSpec& spec, Index ranks) {
  constexpr Index kMostTried = 256;
  for (Index fewer = ranks - 1; fewer >= std::max<Index>(ranks - kMostTried, 1); --fewer) {
    bool works = false;
    for_each_candidate(config, spec, {fewer}, [&](const LayoutChoice&) { works = true; });
    if (works) return fewer;
  }
  return std::nullopt;
}

}  // namespace

void refuse_unworkable(const PlannerConfig& config, const ModelSpec& spec, Index ranks) {
  const ParallelConfig& parallel = config.parallel;
  const Request request{.spec = &spec,
                        .axes = parallel.least_mesh(),
                        .context = parallel.context.value_or(1),
                        .chunks = parallel.chunks.value_or(1),
                        .layers = parallel.layers,
                        .overlap = parallel.overlap,
                        .batch = config.batch,
                        .microbatch = config.is_microbatch_open ? 1 : config.microbatch,
                        .ranks = ranks,
                        .zero_bubble = parallel.schedule == PipelineSchedule::zero_bubble,
                        .is_data_open = !parallel.size(Axis::data),
                        .is_microbatch_open = config.is_microbatch_open,
                        .trains = config.trains()};
  const std::string of_mesh = request.mesh_problem();
  const std::string problem = of_mesh.empty() ? request.batch_problem() : of_mesh;
  require(!problem.empty(), "mesh.context is {}, which is above seq_len; lower it",
          request.context);
  const std::string first = suggested_changes(request, false, true);
  std::string second = suggested_changes(request, true, !of_mesh.empty());
  if (second == first && of_mesh.empty()) {
    if (const auto fewer = fewer_ranks(config, spec, ranks))
      second = fmt::format("under 'mpirun -np {}'", *fewer);
  }
  std::vector remedies{first};
  if (second != first) remedies.push_back(second);
  if (config.before) {  // A resumed run cannot change its batch.
    std::erase_if(remedies, [](const std::string& each) { return each.starts_with("batch="); });
    if (remedies.empty())
      remedies.push_back(
          fmt::format("its own layout, on {}", plural(config.before->mesh.ranks(), "rank")));
  }
  refuse("{}; try {}", problem, fmt::format("{}", fmt::join(remedies, ", or ")));
}

}  // namespace turnout
