#include "planner/devices.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <sstream>

#include "backend/self_check.h"
#include "comm/collectives.h"
#include "comm/launcher.h"
#include "core/error.h"
#include "core/plural.h"
#include "core/system.h"
#include "planner/kernel_use.h"

namespace turnout {
namespace {

// The grouped products fill every SM that they are given, so NCCL's kernels need some of their own.
constexpr int kSmsForNccl = 8;
constexpr Index kMostRanksOnOneGpu = 16;

// Returns none if there is no CUDA library, no driver or no GPU.
std::vector<GpuInfo> gpus_if_any(GpuKind kind) {
  try {
    return list_gpus(kind);
  } catch (const InputError&) {
    return {};
  }
}

// Whether to say why `auto` takes the CPU. Hiding the GPUs is the usual way to ask for that.
bool may_expect_gpu() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') return false;
  return has_nvidia_device() || !gpus_if_any(GpuKind::cuda).empty();
}

GpuRequest request_for(const PlannerConfig& config, GpuKind kind, int index, Index ranks) {
  const bool is_fast = config.precision == DType::bf16;
  return {kind, index, ranks > 1 ? kSmsForNccl : 0, {is_fast, is_fast, is_fast}};
}

// Ranks that see the same GPUs take them in turn, so it also suits a launcher that gives each rank
// its own CUDA_VISIBLE_DEVICES.
int assign_gpu(const DeviceSetting& device, const std::vector<GpuInfo>& gpus, Communicator& comm) {
  std::string seen = host_name();
  for (const GpuInfo& gpu : gpus) seen += " " + gpu.uuid;
  const std::vector<std::string> all = all_gather_values(comm, seen, "choosing GPUs");
  const Index alike = std::ranges::count(all, seen), count = std::ssize(gpus);
  collectively(comm, "choosing GPUs", [&] {
    require(device.index.value_or(0) < count, "there is no GPU {}: the last is {}",
            device.index.value_or(0), count - 1);
    require(device.index || alike <= count,
            "{} ranks run on {}, which has {}; start one rank for each GPU", alike, host_name(),
            plural(count, "GPU"));
  });
  return device.index.value_or(
      static_cast<int>(std::count(all.begin(), all.begin() + comm.rank(), seen)));
}

// Collective. Throws an InputError on every rank if one cannot have a GPU.
Resources open_gpu(const PlannerConfig& config, const DeviceSetting& device, const Resources& host,
                   Communicator& comm) {
  const auto gpus = collectively(comm, "finding GPUs", [&] { return list_gpus(*device.gpu); });
  const int index = assign_gpu(device, gpus, comm);
  const std::string own = host_name() + " " + gpus[index].uuid;
  const Index ranks_on_gpu = std::ranges::count(all_gather_values(comm, own, "choosing GPUs"), own);
  const Context context = collectively(comm, "opening GPUs", [&] {
    require(ranks_on_gpu == 1 || !find_launch(),
            "{} processes would share GPU {} of {}, which NCCL does not allow; give each its own, "
            "or start one process with no launcher",
            ranks_on_gpu, index, host_name());
    return gpu_context(request_for(config, *device.gpu, index, comm.ranks()), host.threads);
  });
  const auto free = collectively(comm, "opening GPUs", [&] { return free_gpu_bytes(context); });
  const auto least = static_cast<Index>(std::ranges::min(
      all_gather_values(comm, static_cast<double>(Index{free / ranks_on_gpu}), "comparing GPUs")));
  return host.on_gpu(config.hardware, *device.gpu, nearest_gpu_model(gpus[index]), context, least,
                     ranks_on_gpu > 1 ? PeerAccess::one_device : PeerAccess::nccl);
}

// Every rank plans all the ranks, and they must come to the same schedules and guards.
void require_same_plan(const RunPlan& plan, Communicator& comm) {
  const auto bytes = static_cast<double>(plan.worst_case_bytes());
  const bool differs = all_gather_values(comm, bytes, "comparing plans")[0] != bytes;
  collectively(comm, "comparing plans", [&] {
    require(!differs,
            "its GPU or its kernels differ from rank 0's; use GPUs of one kind, with the same "
            "TURNOUT_PLAIN_KERNELS");
  });
}

void check_kernels(const Resources& resources, const KernelUse& use, Communicator& comm,
                   const Log& log) {
  std::string warnings;
  collectively(comm, "checking the GPU's kernels", [&] {
    Context context(resources.backend, resources.threads);
    check_gpu_kernels(context, use,
                      Log([&](LogLevel, std::string_view line) { (warnings += line) += '\n'; }));
  });
  std::set<std::string> told;
  for (const std::string& of_rank : gather_to_rank0(comm, warnings, "checking the GPU's kernels")) {
    std::istringstream lines(of_rank);
    for (std::string line; std::getline(lines, line);) {
      if (told.insert(line).second) log.write(LogLevel::warning, line);
    }
  }
}

// What `auto` tries first. A GPU's index is kept only for one rank, on a machine that has it.
DeviceSetting preferred_device(const std::optional<DeviceSetting>& before, Index ranks) {
  DeviceSetting device = before.value_or(DeviceSetting{false, GpuKind::cuda});
  if (device.index && (ranks > 1 || *device.index >= std::ssize(gpus_if_any(*device.gpu)))) {
    device.index.reset();
  }
  return device;
}

void warn_too_large_for_gpu(const PlacedRun& placed, const PlannerConfig& config, const Log& log) {
  log.warning("this runs on the CPU, because on the GPU {}",
              explain_out_of_memory(*placed.plan, config, placed.resources));
}

PlacedRun plan_on(const Resources& resources, const PlannerConfig& config, const ModelSpec& spec,
                  const DeviceSetting& wanted) {
  LayoutSearch search = search_layouts(config, spec, resources);
  const auto plan = search.best.front().plan;
  return {resources,
          std::move(search),
          plan,
          {false, resources.gpu, resources.gpu ? wanted.index : std::nullopt}};
}

// If the run does not fit the GPU, `experts_device=auto` tries it with the experts on the host.
PlacedRun plan_on_gpu(const Resources& gpu, const PlannerConfig& config, const ModelSpec& spec,
                      const DeviceSetting& wanted, const Log& log) {
  PlacedRun whole = plan_on(gpu, config, spec, wanted);
  if (whole.fits() || config.hardware.experts_device != ExpertsDevice::automatic) return whole;
  Resources with_host = gpu;
  with_host.experts_on_host = true;
  PlacedRun split = plan_on(with_host, config, spec, wanted);
  if (!split.fits()) return whole;
  PlannerConfig unsplit = config;
  unsplit.hardware.experts_device = ExpertsDevice::same;
  log.warning("the experts run on the CPU, because on the GPU {}",
              explain_out_of_memory(*whole.plan, unsplit, gpu));
  return split;
}

// Collective. Ranks with other threads or processors may choose otherwise, so all take rank 0's.
void follow_rank0(PlacedRun& placed, const PlannerConfig& config, Communicator& comm) {
  static_assert(std::is_trivially_copyable_v<LayoutChoice>);
  const LayoutChoice own = choice_of(*placed.plan);
  const std::string bytes =
      text_of_rank0(comm, {reinterpret_cast<const char*>(&own), sizeof own}, "comparing plans");
  LayoutChoice choice;
  std::memcpy(&choice, bytes.data(), sizeof choice);
  collectively(comm, "planning", [&] {
    if (choice != own)
      placed.plan = plan_choice(choice, config, placed.plan->spec(), placed.resources);
  });
}

}  // namespace

Index local_ranks(const ParallelConfig& parallel, const DeviceSetting& device, Purpose purpose) {
  const Index ranks = parallel.fewest_ranks();
  if (ranks == 1 || (!device.is_auto && !device.gpu)) return 1;
  if (device.index) {
    if (purpose != Purpose::train) return 1;
    require(ranks <= kMostRanksOnOneGpu,
            "device is {}, but at most {} ranks can share a GPU, not {}", device.to_string(),
            kMostRanksOnOneGpu, ranks);
    return ranks;
  }
  const Index gpus = std::ssize(gpus_if_any(device.gpu.value_or(GpuKind::cuda)));
  if (gpus >= ranks) return ranks;
  require(gpus == 0 || purpose != Purpose::train,
          "the mesh {} needs {} GPUs, but this machine has {}; shrink it, or start its ranks on "
          "several machines with mpirun or srun, or here on the CPU with device=cpu and mpirun",
          parallel.least_mesh().to_string(), ranks, gpus);
  return 1;
}

PlacedRun place_run(const PlannerConfig& config, const ModelSpec& spec, const Resources& host,
                    Communicator& comm, const Log& log,
                    const std::optional<DeviceSetting>& before) {
  const bool is_auto = config.hardware.device.is_auto;
  const DeviceSetting device =
      is_auto ? preferred_device(before, comm.ranks()) : config.hardware.device;
  const auto agreed = [&](const auto& plan) {
    PlacedRun placed = collectively(comm, "planning", plan);
    follow_rank0(placed, config, comm);
    return placed;
  };
  const auto on_host = [&] { return agreed([&] { return plan_on(host, config, spec, device); }); };
  if (!device.gpu) {
    if (is_auto && may_expect_gpu()) {
      log.warning("this stays on the CPU, where it ran; device=cuda moves it to the GPU");
    }
    return on_host();
  }

  std::optional<Resources> gpu;
  try {
    gpu = open_gpu(config, device, host, comm);
  } catch (const InputError& error) {
    if (!is_shared_failure(comm)) throw;
    if (!is_auto) {
      on_rank0(comm, "opening GPUs",
               [&] { refuse("device is {}, but {}", device.to_string(), error.what()); });
    }
    if (before || may_expect_gpu()) {
      log.warning("this runs on the CPU, because {}", error.what());
    }
    return on_host();
  }

  PlacedRun placed = agreed([&] { return plan_on_gpu(*gpu, config, spec, device, log); });
  require_same_plan(*placed.plan, comm);
  if (!placed.fits()) {
    if (!is_auto) return placed;
    PlacedRun on_cpu = on_host();
    if (any_over_ranks(comm, !on_cpu.fits(), "comparing plans")) return placed;
    on_rank0(comm, "planning", [&] { warn_too_large_for_gpu(placed, config, log); });
    return on_cpu;
  }
  PlannerConfig on_mesh = config;
  on_mesh.parallel.pin(choice_of(*placed.plan));
  check_kernels(placed.resources, kernel_use(on_mesh, spec), comm, log);
  // A plain kernel may take other workspace than the fast one that it replaces.
  placed = agreed([&] {
    placed.plan = plan_choice(choice_of(*placed.plan), config, spec, placed.resources);
    return placed.fits() ? placed : plan_on(placed.resources, on_mesh, spec, device);
  });
  require_same_plan(*placed.plan, comm);
  return placed;
}

PlacedRun place_without_gpu(const PlannerConfig& config, const ModelSpec& spec,
                            const Resources& host, const Log& log) {
  const DeviceSetting& device = config.hardware.device;
  const GpuModel* named = find_gpu_model(config.hardware.name);
  if (!device.is_auto && !device.gpu) return plan_on(host, config, spec, device);
  const GpuKind kind = device.gpu.value_or(GpuKind::cuda);
  const std::vector<GpuInfo> gpus = named != nullptr ? std::vector<GpuInfo>() : gpus_if_any(kind);
  if (device.is_auto && gpus.empty() && named == nullptr)
    return plan_on(host, config, spec, device);

  // A CUDA context and the libraries' code take about this much before a run measures what is free.
  constexpr Index kContextBytes = Index{1} << 30;
  const int index = device.index.value_or(0);
  const Index ranks_on_gpu = device.index ? host.ranks : 1;
  const GpuModel* model = named != nullptr ? named : find_gpu_model("h100");
  std::optional<Index> total;
  if (named != nullptr) total = named->memory_gib << 30;
  if (index < std::ssize(gpus)) {
    model = &nearest_gpu_model(gpus[index]);
    total = gpus[index].total_bytes;
  }
  const Index bytes = total ? std::max<Index>(*total - kContextBytes, 0) / ranks_on_gpu : kNoLimit;
  const Context context = nominal_gpu_context(request_for(config, kind, index, host.ranks));
  const Resources gpu = host.on_gpu(config.hardware, kind, *model, context, bytes,
                                    ranks_on_gpu > 1 ? PeerAccess::one_device : PeerAccess::nccl);
  PlacedRun placed = plan_on_gpu(gpu, config, spec, device, log);
  if (placed.fits() || !device.is_auto || named != nullptr) return placed;
  warn_too_large_for_gpu(placed, config, log);
  return plan_on(host, config, spec, device);
}

}  // namespace turnout
