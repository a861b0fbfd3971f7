#include "planner/choose_layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "model/work.h"

namespace turnout {
namespace {

// Settings and a number of ranks, which may not go together.
struct Request {
  Options options;
  Index ranks, layers;
  bool trains;

  Index stages() const { return options.mesh.size(Axis::stage); }
  Index parts() const { return stages() * options.pipeline_chunks; }
  Index shares() const { return ranks / stages(); }
  bool zero_bubble() const { return options.pipeline_schedule == "zero_bubble"; }
  bool data_takes_rest() const { return options.mesh.size(Axis::data) == kUnset; }

  Index fewest_microbatches() const {
    return options.pipeline_chunks > 1 ? stages() : options.overlap == true ? 2 : 1;
  }

  Mesh mesh() const {
    Mesh whole = options.mesh;
    if (data_takes_rest())
      whole.size(Axis::data) = std::max<Index>(ranks / fewest_ranks(options), 1);
    return whole;
  }

  bool layers_add_up() const {
    const std::vector<Index>& counts = options.pipeline_layers;
    return counts.empty() || (std::ssize(counts) == parts() &&
                              std::accumulate(counts.begin(), counts.end(), Index{0}) == layers);
  }

  // Empty if it works.
  std::string pipeline_fault() const {
    const Index chunks = options.pipeline_chunks;
    if (stages() > layers) {
      return fmt::format("mesh.stage is {}, but the model has only {} layers", stages(), layers);
    }
    if (mesh().ranks() != ranks) {
      return fmt::format("the mesh {} needs {}{} ranks, not {}", options.mesh.to_string(),
                         data_takes_rest() ? "a multiple of " : "", fewest_ranks(options), ranks);
    }
    if (stages() == 1 && chunks > 1) return "pipeline.chunks needs a mesh.stage above 1";
    if (parts() > layers) {
      return fmt::format("pipeline.chunks is {}, which makes {} parts of only {} layers", chunks,
                         parts(), layers);
    }
    if (zero_bubble() && (chunks > 1 || options.overlap == true)) {
      return fmt::format("pipeline.schedule=zero_bubble does not go with {}",
                         chunks > 1 ? "pipeline.chunks" : "overlap");
    }
    if (layers_add_up()) return "";
    return fmt::format(
        "pipeline.layers needs {} numbers, one for each chunk of each stage, that add up to the "
        "model's {} layers",
        parts(), layers);
  }

  std::string batch_fault() const {
    const Index unit = shares() * options.microbatch;
    const std::string on_ranks = shares() > 1 ? fmt::format(" on each of {} ranks", shares()) : "";
    if (!trains) return "";
    if (options.batch % unit != 0) {
      return fmt::format("microbatch is {}{}, which does not divide the batch of {}",
                         options.microbatch, on_ranks, options.batch);
    }
    if (options.batch / unit >= fewest_microbatches()) return "";
    return fmt::format(
        "{} needs at least {} micro-batches{}, but batch={} and microbatch={} give {}",
        options.pipeline_chunks > 1 ? "pipeline.chunks" : "overlap", fewest_microbatches(),
        on_ranks, options.batch, options.microbatch, options.batch / unit);
  }

  void mend_pipeline(bool keeps_ranks) {
    options.mesh.size(Axis::stage) = std::min(stages(), layers);
    if (keeps_ranks) {
      Index left = ranks;
      for (const Axis axis : {Axis::expert, Axis::stage, Axis::fsdp}) {
        left /= options.mesh.size(axis) = largest_divisor(left, options.mesh.size(axis));
      }
      if (!data_takes_rest()) options.mesh.size(Axis::data) = left;
    }
    ranks = mesh().ranks();
    options.pipeline_chunks =
        stages() == 1 || zero_bubble() ? 1 : std::min(options.pipeline_chunks, layers / stages());
    if (zero_bubble() && options.overlap == true) options.overlap = false;
    if (!layers_add_up()) options.pipeline_layers.clear();
  }

  void mend_batch(bool keeps_batch) {
    if (batch_fault().empty()) return;
    const Index each = options.batch / shares();
    const Index unit = shares() * options.microbatch;
    if (keeps_batch && options.batch % shares() == 0 && each >= fewest_microbatches()) {
      options.microbatch =
          largest_divisor(each, std::min(options.microbatch, each / fewest_microbatches()));
    } else {
      options.batch = std::max(round_up(options.batch, unit), fewest_microbatches() * unit);
    }
  }
};

// The changes that make a request work.
std::string mended(Request given, bool keeps_ranks, bool keeps_batch) {
  Request near = given;
  near.mend_pipeline(keeps_ranks);
  near.mend_batch(keeps_batch);
  expect(near.pipeline_fault().empty() && near.batch_fault().empty());
  const std::vector<Setting> before = settings_of(given.options), after = settings_of(near.options);
  std::vector<std::string> words;
  for (std::size_t i = 0; i < after.size(); ++i) {
    // The default microbatch would follow a new batch.
    const bool is_pinned =
        after[i].name == "microbatch" && near.options.batch != given.options.batch;
    if (after[i].value() == before[i].value() && !is_pinned) continue;
    words.push_back(fmt::format("{}={}", after[i].name, after[i].value().value_or("auto")));
  }
  if (near.ranks != given.ranks) words.push_back(fmt::format("under 'mpirun -np {}'", near.ranks));
  return fmt::format("{}", fmt::join(words, " "));
}

void require_workable(const Request& request) {
  const std::string of_pipeline = request.pipeline_fault();
  const std::string fault = of_pipeline.empty() ? request.batch_fault() : of_pipeline;
  if (fault.empty()) return;
  const std::string first = mended(request, false, true);
  const std::string second = mended(request, true, !of_pipeline.empty());
  refuse("{}; try {}{}", fault, first, second == first ? "" : ", or " + second);
}

double whole_step_cost(const ModelConfig& config, Index seq_len, NodeId site) {
  double operations = 0;
  for (const Phase phase : {Phase::forward, Phase::backward_input, Phase::backward_weights}) {
    operations += operations_of({phase, site}, config, seq_len);
  }
  return operations;
}

std::vector<Index> cuts_by_cost(const ModelConfig& config, Index seq_len,
                                const Pipeline& pipeline) {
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
  return balanced_cuts(std::span(costs).first(config.layers), embedding, after_layers,
                       pipeline.stages, pipeline.chunks);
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

Layout arrange(const Options& options, const ModelConfig& config, Index ranks, bool trains) {
  require(options.mtp_depth < options.seq_len,
          "mtp.depth is {}, which looks past the end of every sequence; keep it below seq_len",
          options.mtp_depth);
  const Request request{options, ranks, config.layers, trains};
  require_workable(request);
  Pipeline pipeline{.stages = request.stages(),
                    .chunks = options.pipeline_chunks,
                    .zero_bubble = request.zero_bubble(),
                    .delay_wgrad = options.delay_wgrad.value_or(options.overlap != false)};
  if (const std::vector<Index>& counts = options.pipeline_layers; !counts.empty()) {
    std::partial_sum(counts.begin(), counts.end() - 1, std::back_inserter(pipeline.cuts));
  } else if (pipeline.stages > 1) {
    pipeline.cuts = cuts_by_cost(config, options.seq_len, pipeline);
  }
  return {request.mesh(),
          {options.sharding, options.sharding_fill == "default"},
          options.dispatcher == "all_gather" ? Dispatcher::all_gather : Dispatcher::all_to_all,
          pipeline};
}

}  // namespace turnout
