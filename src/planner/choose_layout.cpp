#include "planner/choose_layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/plural.h"
#include "model/model.h"

namespace turnout {
namespace {

// Settings and a number of ranks, which may not go together.
struct Request {
  ParallelConfig parallel;
  Index batch, microbatch, ranks, layers;
  bool trains;

  Index stages() const { return parallel.mesh.size(Axis::stage); }
  Index parts() const { return stages() * parallel.chunks; }
  Index data_parallel_size() const { return ranks / stages() / parallel.context; }
  bool zero_bubble() const { return parallel.schedule == PipelineSchedule::zero_bubble; }
  Index fewest_microbatches() const {
    return parallel.chunks > 1 ? stages() : parallel.overlap == true ? 2 : 1;
  }

  Mesh mesh() const {
    Mesh whole = parallel.mesh;
    if (parallel.data_takes_rest)
      whole.size(Axis::data) = std::max<Index>(ranks / parallel.fewest_ranks(), 1);
    return whole;
  }

  // The settings that mending may change, as text.
  std::vector<std::pair<std::string, std::string>> settings() const {
    std::vector<std::pair<std::string, std::string>> all{
        {"batch", std::to_string(batch)}, {"microbatch", std::to_string(microbatch)}};
    for (const Axis axis : {Axis::stage, Axis::data, Axis::fsdp, Axis::expert})
      all.emplace_back(fmt::format("mesh.{}", name_of(axis)),
                       std::to_string(parallel.mesh.size(axis)));
    all.emplace_back("pipeline.chunks", std::to_string(parallel.chunks));
    all.emplace_back("pipeline.layers", parallel.layers.empty()
                                            ? "auto"
                                            : fmt::format("{}", fmt::join(parallel.layers, ",")));
    all.emplace_back("overlap", parallel.overlap ? fmt::format("{}", *parallel.overlap) : "auto");
    return all;
  }

  bool layers_add_up() const {
    const std::vector<Index>& counts = parallel.layers;
    return counts.empty() || (std::ssize(counts) == parts() &&
                              std::accumulate(counts.begin(), counts.end(), Index{0}) == layers);
  }

  // These two return nothing if there is no problem.
  std::string pipeline_problem() const {
    const Index chunks = parallel.chunks;
    if (stages() > layers) {
      return fmt::format("mesh.stage is {}, but the model has only {}", stages(),
                         plural(layers, "layer"));
    }
    if (mesh().ranks() != ranks) {
      return fmt::format("the mesh {} needs {}{}, not {}", parallel.mesh.to_string(),
                         parallel.data_takes_rest ? "a multiple of " : "",
                         plural(parallel.fewest_ranks(), "rank"), ranks);
    }
    if (stages() == 1 && chunks > 1) return "pipeline.chunks needs a mesh.stage above 1";
    if (parts() > layers) {
      return fmt::format("pipeline.chunks is {}, which makes {} parts of only {}", chunks, parts(),
                         plural(layers, "layer"));
    }
    if (zero_bubble() && (chunks > 1 || parallel.overlap == true)) {
      return fmt::format("pipeline.schedule=zero_bubble does not go with {}",
                         chunks > 1 ? "pipeline.chunks" : "overlap");
    }
    if (layers_add_up()) return "";
    return fmt::format(
        "pipeline.layers needs {}, one for each chunk of each stage, with a sum of the model's {}",
        plural(parts(), "number"), plural(layers, "layer"));
  }

  std::string batch_problem() const {
    const Index unit = data_parallel_size() * microbatch;
    const std::string on_ranks =
        data_parallel_size() > 1 ? fmt::format(" on each of {} ranks", data_parallel_size()) : "";
    if (!trains) return "";
    if (batch % unit != 0) {
      return fmt::format("microbatch is {}{}, which does not divide the batch of {}", microbatch,
                         on_ranks, batch);
    }
    if (batch / unit >= fewest_microbatches()) return "";
    return fmt::format(
        "{} needs at least {} micro-batches{}, but batch={} and microbatch={} give {}",
        parallel.chunks > 1 ? "pipeline.chunks" : "overlap", fewest_microbatches(), on_ranks, batch,
        microbatch, batch / unit);
  }

  void mend_pipeline(bool keeps_ranks) {
    parallel.mesh.size(Axis::stage) = std::min(stages(), layers);
    if (keeps_ranks) {
      Index left = ranks;
      for (const Axis axis : {Axis::expert, Axis::stage, Axis::fsdp}) {
        left /= parallel.mesh.size(axis) = largest_divisor(left, parallel.mesh.size(axis));
      }
      if (!parallel.data_takes_rest) parallel.mesh.size(Axis::data) = left;
    }
    ranks = mesh().ranks();
    parallel.chunks =
        stages() == 1 || zero_bubble() ? 1 : std::min(parallel.chunks, layers / stages());
    if (zero_bubble() && parallel.overlap == true) parallel.overlap = false;
    if (!layers_add_up()) parallel.layers.clear();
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
  near.mend_pipeline(keeps_ranks);
  near.mend_batch(keeps_batch);
  expect(near.pipeline_problem().empty() && near.batch_problem().empty());
  const auto before = given.settings(), after = near.settings();
  std::vector<std::string> words;
  for (std::size_t i = 0; i < after.size(); ++i) {
    const auto& [name, value] = after[i];
    // The default microbatch would follow a new batch, so it is then named too.
    const bool is_pinned = name == "microbatch" && near.batch != given.batch;
    if (after[i] != before[i] || is_pinned) words.push_back(fmt::format("{}={}", name, value));
  }
  if (near.ranks != given.ranks) words.push_back(fmt::format("under 'mpirun -np {}'", near.ranks));
  return fmt::format("{}", fmt::join(words, " "));
}

void require_workable(const Request& request) {
  const std::string of_pipeline = request.pipeline_problem();
  const std::string problem = of_pipeline.empty() ? request.batch_problem() : of_pipeline;
  if (problem.empty()) return;
  const std::string first = suggested_changes(request, false, true);
  const std::string second = suggested_changes(request, true, !of_pipeline.empty());
  refuse("{}; try {}{}", problem, first, second == first ? "" : ", or " + second);
}

// Balances the parts of the pipeline by their FLOPs in a whole step.
std::vector<Index> cuts_by_cost(const ModelSpec& spec, Index seq_len, const Pipeline& pipeline) {
  Parameters parameters;
  const Model model(parameters, spec);
  std::vector<double> layer_costs(spec.layer_count());
  double last_part_cost = 0;
  for (const auto* nodes : {&model.graph().nodes, &model.graph().mtp_nodes}) {
    for (const NodeId node : *nodes) {
      const bool is_in_layer = node.is_in_block() && node.layer < spec.layer_count();
      for (const Phase phase : {Phase::forward, Phase::backward_input, Phase::backward_weights})
        (is_in_layer ? layer_costs[node.layer] : last_part_cost) +=
            model.flops({phase, node}, seq_len);
    }
  }
  const auto embedding_cost = static_cast<double>(2 * spec.hidden);  // A copy, and a sum.
  return balanced_cuts(layer_costs, embedding_cost, last_part_cost, pipeline.stages,
                       pipeline.chunks);
}

}  // namespace

Index ParallelConfig::fewest_ranks() const {
  constexpr double kMostRanks = 1 << 20;
  double product = 1;
  for (const Index size : mesh.sizes) product *= static_cast<double>(size);
  require(product <= kMostRanks, "mesh: it has {:.0f} ranks, above the limit of {:.0f}", product,
          kMostRanks);
  return static_cast<Index>(product);
}

Layout choose_layout(const PlannerConfig& config, const ModelSpec& spec, Index ranks) {
  require(spec.mtp_depth < config.seq_len,
          "mtp.depth is {}, which looks past the end of every sequence; keep it below seq_len",
          spec.mtp_depth);
  const ParallelConfig& parallel = config.parallel;
  const Request request{parallel, config.batch,       config.microbatch,
                        ranks,    spec.layer_count(), config.trains()};
  require_workable(request);
  Pipeline pipeline{.stages = request.stages(),
                    .chunks = parallel.chunks,
                    .zero_bubble = request.zero_bubble(),
                    .delay_wgrad = parallel.delay_wgrad.value_or(parallel.overlap != false)};
  if (const std::vector<Index>& counts = parallel.layers; !counts.empty()) {
    std::partial_sum(counts.begin(), counts.end() - 1, std::back_inserter(pipeline.cuts));
  } else if (pipeline.stages > 1) {
    pipeline.cuts = cuts_by_cost(spec, config.seq_len, pipeline);
  }
  return {.mesh = request.mesh(),
          .sharding = parallel.sharding,
          .dispatcher = parallel.dispatcher,
          .pipeline = pipeline,
          .context = parallel.context,
          .expert_copies = parallel.expert_copies.value_or(0)};
}

}  // namespace turnout
