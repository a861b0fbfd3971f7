#include "train/planning/arrange.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "model/work.h"
#include "train/defaults.h"

namespace turnout {
namespace {

Mesh mesh_of(const Options& options, Index ranks) {
  const Index fewest = fewest_ranks(options);
  const bool takes_rest = options.mesh.size(Axis::data) == kUnset;
  Mesh mesh = options.mesh;
  if (takes_rest) mesh.sizes[static_cast<int>(Axis::data)] = std::max<Index>(ranks / fewest, 1);
  if (mesh.ranks() == ranks) return mesh;

  Mesh nearest = mesh;
  Index left = ranks;
  for (const Axis axis : {Axis::expert, Axis::stage, Axis::fsdp}) {
    Index& size = nearest.sizes[static_cast<int>(axis)];
    size = largest_divisor(left, size);
    left /= size;
  }
  nearest.sizes[static_cast<int>(Axis::data)] = left;
  refuse("mesh: {} needs {}{} ranks, not {}; start it with 'mpirun -np {}', or {}",
         options.mesh.to_string(), takes_rest ? "a multiple of " : "", fewest, ranks, mesh.ranks(),
         ranks == 1 ? "leave the mesh unset" : "use the mesh " + nearest.to_string());
}

double whole_step_cost(const ModelConfig& config, Index seq_len, Site site) {
  double operations = 0;
  for (const Phase phase : {Phase::forward, Phase::backward_input, Phase::backward_weights}) {
    operations += operations_of({phase, site}, config, seq_len);
  }
  return operations;
}

std::vector<Index> cuts_by_cost(const ModelConfig& config, Index seq_len, Index parts) {
  std::vector<double> costs(config.blocks());
  for (Index block = 0; block < config.blocks(); ++block) {
    for (const Node node : {Node::attention, Node::route, Node::experts}) {
      costs[block] += whole_step_cost(config, seq_len, {node, block});
    }
  }
  const auto depth = static_cast<double>(config.mtp_depth);
  const double after_layers = std::accumulate(costs.begin() + config.layers, costs.end(), 0.0) +
                              depth * whole_step_cost(config, seq_len, {Node::merge}) +
                              (depth + 1) * whole_step_cost(config, seq_len, {Node::head});
  const auto embedding = static_cast<double>(2 * config.hidden);  // A copy, and a sum.
  return balanced_cuts(std::span(costs).first(config.layers), embedding, after_layers, parts);
}

std::vector<Index> cuts_by_hand(const std::vector<Index>& counts, Index layers, Index parts) {
  const Index total = std::accumulate(counts.begin(), counts.end(), Index{0});
  require(std::ssize(counts) == parts && total == layers,
          "pipeline.layers has {} numbers that add up to {}; it needs {}, one for each chunk of "
          "each stage, that add up to the model's {} layers",
          counts.size(), total, parts, layers);
  std::vector<Index> cuts(parts - 1);
  std::partial_sum(counts.begin(), counts.end() - 1, cuts.begin());
  return cuts;
}

Pipeline pipeline_of(const Options& options, const ModelConfig& config, Index stages) {
  const Index chunks = options.pipeline_chunks;
  Pipeline pipeline{.stages = stages,
                    .chunks = chunks,
                    .zero_bubble = options.pipeline_schedule == "zero_bubble",
                    .delay_wgrad = options.delay_wgrad.value_or(options.overlap != false)};
  require(stages <= config.layers,
          "mesh.stage is {}, but the model has only {} layers; try mesh.stage={}", stages,
          config.layers, largest_divisor(stages, config.layers));
  require(
      stages > 1 || chunks == 1,
      "pipeline.chunks is {}, but there is only one stage; set mesh.stage, or pipeline.chunks=1",
      chunks);
  require(pipeline.parts() <= config.layers,
          "pipeline.chunks is {}, which with {} stages makes {} parts of only {} layers; try "
          "pipeline.chunks={}",
          chunks, stages, pipeline.parts(), config.layers, config.layers / stages);
  require(!pipeline.zero_bubble || (chunks == 1 && options.overlap != true),
          "pipeline.schedule=zero_bubble does not go with {}; drop that, or use 1f1b",
          chunks > 1 ? "pipeline.chunks" : "overlap");
  if (!options.pipeline_layers.empty()) {
    pipeline.cuts = cuts_by_hand(options.pipeline_layers, config.layers, pipeline.parts());
  } else if (stages > 1) {
    pipeline.cuts = cuts_by_cost(config, options.seq_len, pipeline.parts());
  }
  return pipeline;
}

}  // namespace

Index fewest_ranks(const Options& options) {
  constexpr double kMostRanks = 1 << 20;
  double product = 1;
  for (const Index size : options.mesh.sizes) product *= static_cast<double>(std::abs(size));
  require(product <= kMostRanks, "mesh: it has {} ranks, above the limit of {}", product,
          kMostRanks);
  return static_cast<Index>(product);
}

Layout arrange(const Options& options, const ModelConfig& config, Index ranks) {
  require(options.mtp_depth < options.seq_len,
          "mtp.depth is {}, which looks past the end of every sequence; keep it below seq_len",
          options.mtp_depth);
  const Mesh mesh = mesh_of(options, ranks);
  return {mesh,
          {options.sharding, options.sharding_fill == "default"},
          options.dispatcher == "all_gather" ? Dispatcher::all_gather : Dispatcher::all_to_all,
          pipeline_of(options, config, mesh.size(Axis::stage))};
}

Index count_microbatches(const Options& options, const Layout& layout) {
  const Index shares = layout.batch_shares();
  const Pipeline& pipeline = layout.pipeline;
  const Index fewest = pipeline.chunks > 1 ? pipeline.stages : options.overlap == true ? 2 : 1;
  const Index unit = shares * options.microbatch;
  if (options.batch % unit == 0 && options.batch / unit >= fewest) return options.batch / unit;

  const Index each = options.batch / shares;
  const std::string smaller =
      options.batch % shares == 0 && each >= fewest
          ? fmt::format("microbatch={} or ",
                        largest_divisor(each, std::min(options.microbatch, each / fewest)))
          : "";
  const Index larger = std::max(round_up(options.batch, unit), fewest * unit);
  const std::string on_ranks = shares > 1 ? fmt::format(" on each of {} ranks", shares) : "";
  require(options.batch % unit == 0,
          "microbatch is {}{}, which does not divide the batch of {}; try {}batch={}",
          options.microbatch, on_ranks, options.batch, smaller, larger);
  refuse(
      "{} needs at least {} micro-batches{}, but batch={} and microbatch={} give {}; try "
      "{}batch={}",
      pipeline.chunks > 1 ? "pipeline.chunks" : "overlap", fewest, on_ranks, options.batch,
      options.microbatch, options.batch / unit, smaller, larger);
}

}  // namespace turnout
