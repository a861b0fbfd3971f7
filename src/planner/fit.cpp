#include "planner/fit.h"

#include <fmt/format.h>

#include "backend/factory.h"
#include "comm/host_share.h"
#include "io/text.h"
#include "planner/choose_layout.h"
#include "planner/forecast.h"

namespace turnout {
namespace {

// Not measured: the host's side of CUDA and its libraries.
constexpr Index kHostBesideGpu = Index{1} << 30;

// Returns 2 if any routing fits, 1 if balanced routing does, else 0.
int fit_of(const RunPlan& plan, const Resources& resources) {
  return !resources.holds(plan) ? 0 : plan.worst_case_bytes() <= resources.memory_limit ? 2 : 1;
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
          .host_limit = share.memory_bytes};
}

Resources Resources::on_gpu(const HardwareConfig& hardware, GpuKind kind, const Context& context,
                            Index free_bytes, PeerAccess access) const {
  const Index limit = hardware.memory_limit.value_or(kNoLimit);
  return {ranks,
          threads,
          std::min(limit, free_bytes),
          data_bytes,
          context.shared_backend(),
          kind,
          access,
          hardware.experts_device == ExpertsDevice::cpu,
          host_limit};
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

std::shared_ptr<const RunPlan> plan_run(const PlannerConfig& config, const ModelSpec& spec,
                                        const Resources& resources) {
  RunShape shape{
      .engine = {config.purpose, config.precision, resources.threads, config.longest_sequence(),
                 config.remat, choose_layout(config, spec, resources.ranks), resources.backend,
                 config.seq_len, config.moments, config.batch},
      .microbatch = config.microbatch,
      .process_bytes = resources.process_bytes(),
      .host_process_bytes = resources.data_bytes + kHostBesideGpu};
  Layout& layout = shape.engine.layout;
  layout.experts_on_host = resources.experts_on_host && spec.moe_layer_count() > 0;
  const auto plan_with = [&](bool overlap) {
    layout.pipeline.overlap = overlap;
    return std::make_shared<const RunPlan>(spec, shape);
  };
  if (!config.trains()) return plan_with(false);
  shape.microbatches = layout.microbatches_in(config.batch, config.microbatch);
  if (config.parallel.overlap) return plan_with(*config.parallel.overlap);
  if ((layout.mesh.size(Axis::expert) == 1 && !layout.experts_on_host) || shape.microbatches == 1 ||
      layout.pipeline.zero_bubble) {
    return plan_with(false);
  }
  auto paired = plan_with(true);
  const int fit = fit_of(*paired, resources);
  const bool hides = layout.experts_on_host || !paired->graph().expert_parallel_layers.empty();
  if (hides && fit == 2 && layout.pipeline.stages == 1) return paired;
  auto plain = plan_with(false);
  if (!hides || fit == 0 || fit < fit_of(*plain, resources)) return plain;
  // Between uneven stages, pairs can wait longer than they save. The link is unknown, and there is
  // more to lose on a slow one, so it is judged on 10 Gbit/s.
  const Speeds modest{.link_bytes = 10e9 / 8};
  return forecast(*paired, modest).seconds <= forecast(*plain, modest).seconds ? paired : plain;
}

}  // namespace turnout
