#include "planner/fit.h"

#include <fmt/format.h>

#include <numeric>

#include "backend/factory.h"
#include "comm/host_share.h"
#include "core/system.h"
#include "io/text.h"
#include "planner/expert_copies.h"

namespace turnout {
namespace {

// Not measured: the host's side of CUDA and its libraries.
constexpr Index kHostBesideGpu = Index{1} << 30;

// Balances the parts of the pipeline by their FLOPs in a whole step.
std::vector<Index> cuts_by_cost(const ModelSpec& spec, const Model& model, Index seq_len,
                                const Pipeline& pipeline) {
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

// A mesh's groups are runs of neighbours, so ranks count as one node only while they are in a run.
Index ranks_on_first_node(Communicator& comm) {
  const std::vector<std::string> hosts = all_gather_values(comm, host_name(), "comparing hosts");
  return std::ranges::find_if(hosts, [&](const auto& host) { return host != hosts[0]; }) -
         hosts.begin();
}

}  // namespace

std::string limit_of(const HardwareConfig& hardware, const Resources& resources) {
  if (resources.gpu && resources.memory_limit != hardware.memory_limit) {
    return fmt::format("the GPU has {} free{}", format_bytes(resources.memory_limit),
                       resources.ranks > 1 ? " for a rank" : "");
  }
  return fmt::format("{} {}",
                     hardware.memory_limit ? "memory_limit is"
                     : resources.ranks > 1
                         ? "the default memory_limit, a rank's share of its machine, is"
                         : "the default memory_limit, all that the machine allows, is",
                     format_bytes(resources.memory_limit));
}

Resources Resources::of(const HardwareConfig& hardware, Communicator& comm) {
  const HostShare share = share_of_host(comm, default_thread_count());
  return {.ranks = comm.ranks(),
          .threads = hardware.threads > 0 ? static_cast<int>(hardware.threads) : share.threads,
          .memory_limit = hardware.memory_limit.value_or(share.memory_bytes),
          .host_limit = share.memory_bytes,
          .ranks_per_node = ranks_on_first_node(comm)};
}

Resources Resources::on_gpu(const HardwareConfig& hardware, GpuKind kind, const GpuModel& model,
                            const Context& context, Index free_bytes, PeerAccess access) const {
  Resources same = *this;
  same.memory_limit = std::min(hardware.memory_limit.value_or(kNoLimit), free_bytes);
  same.backend = context.shared_backend();
  same.gpu = kind;
  same.gpu_model = &model;
  same.peer_access = access;
  same.experts_on_host = hardware.experts_device == ExpertsDevice::cpu;
  return same;
}

Speeds Resources::speeds(const PlannerConfig& config) const {
  return speeds_of(config.hardware, config.precision, {gpu_model, threads, ranks, ranks_per_node});
}

Index Resources::process_bytes() const {
  // Not measured: the kernels that cuBLASLt loads as it meets shapes, 2 MiB of rounding for each
  // arena, and NCCL's buffers for five communicators.
  constexpr Index kLoneGpu = Index{512} << 20, kGpuWithPeers = Index{2} << 30;
  // Measured on Linux with Open MPI 5. Each arena's last huge page is counted here too.
  constexpr Index kLoneProcess = Index{16} << 20, kRankProcess = Index{48} << 20;
  if (gpu) return ranks > 1 && peer_access == PeerAccess::nccl ? kGpuWithPeers : kLoneGpu;
  return data_bytes + (ranks > 1 ? kRankProcess : kLoneProcess);
}

Pipeline pipeline_of(const LayoutChoice& choice, const PlannerConfig& config, const ModelSpec& spec,
                     const Model& model) {
  const ParallelConfig& parallel = config.parallel;
  Pipeline pipeline{.stages = choice.stages(),
                    .chunks = choice.chunks,
                    .zero_bubble = choice.zero_bubble,
                    .overlap = choice.overlap,
                    .delay_wgrad = parallel.delay_wgrad.value_or(parallel.overlap != false)};
  if (const std::vector<Index>& counts = parallel.layers; !counts.empty()) {
    std::partial_sum(counts.begin(), counts.end() - 1, std::back_inserter(pipeline.cuts));
  } else if (pipeline.stages > 1) {
    pipeline.cuts = cuts_by_cost(spec, model, config.seq_len, pipeline);
  }
  return pipeline;
}

std::shared_ptr<const RunPlan> plan_choice(const LayoutChoice& choice, const PlannerConfig& config,
                                           const ModelSpec& spec, const Resources& resources) {
  Parameters parameters;
  const Layout layout{
      .mesh = choice.mesh,
      .sharding = config.parallel.sharding,
      .dispatcher = config.parallel.dispatcher,
      .pipeline = pipeline_of(choice, config, spec, Model(parameters, spec)),
      .experts_on_host = resources.experts_on_host && spec.moe_layer_count() > 0,
      .context = choice.context,
      .expert_copies = config.parallel.expert_copies.value_or(choice.expert_copies)};
  const Index copy_cost =
      config.parallel.expert_copy_cost.value_or(choice.expert_copy_cost.value_or(
          layout.expert_copies == 0
              ? 0
              : expert_copy_cost(parameters, choice.mesh.size(Axis::expert), config, resources)));
  return std::make_shared<const RunPlan>(
      spec,
      RunShape{.engine = {.purpose = config.purpose,
                          .precision = config.precision,
                          .threads = resources.threads,
                          .positions = config.longest_sequence(),
                          .remat = choice.remat,
                          .layout = layout,
                          .backend = resources.backend,
                          .sequence_length = config.seq_len,
                          .moments = config.moments,
                          .cache_slots = config.batch,
                          .expert_copy_cost = copy_cost},
               .microbatch = choice.microbatch,
               .microbatches =
                   config.trains() ? layout.microbatches_in(config.batch, choice.microbatch) : 1,
               .process_bytes = resources.process_bytes(),
               .host_process_bytes = resources.data_bytes + kHostBesideGpu});
}

LayoutChoice choice_of(const RunPlan& plan) {
  const Layout& layout = plan.layout();
  return {.mesh = layout.mesh,
          .context = layout.context,
          .chunks = layout.pipeline.chunks,
          .microbatch = plan.shape().microbatch,
          .zero_bubble = layout.pipeline.zero_bubble,
          .overlap = layout.pipeline.overlap,
          .remat = plan.shape().engine.remat,
          .expert_copies = layout.expert_copies,
          .expert_copy_cost = plan.shape().engine.expert_copy_cost};
}

}  // namespace turnout
