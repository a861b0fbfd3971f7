#include "planner/hardware.h"

#include <cmath>

#include "backend/factory.h"
#include "core/plural.h"
#include "io/text.h"

namespace turnout {
namespace {

// FlashAttention-2 reaches 319 TFLOP/s on an H100. The other GPUs' attention figures are guesses
// from that, since its instructions cannot fill Blackwell's tensor cores.
constexpr GpuModel kGpuModels[] = {
    {"a100", 312, 180, 2039, 80, 300, 200, 8},     {"h100", 989, 320, 3350, 80, 450, 400, 8},
    {"h200", 989, 320, 4800, 140, 450, 400, 8},    {"b200", 2250, 450, 7700, 178, 900, 400, 8},
    {"gb300", 2500, 500, 8000, 268, 900, 800, 72}, {"rtx4090", 165, 130, 1008, 24, 16, 10, 8}};

// The shares of a data sheet's figures that are reached. Nothing has been timed on a GPU.
constexpr double kGpuGemmShare = 0.65, kGpuBandwidthShare = 0.8;

Processor gpu_processor(const GpuModel& gpu, DType precision) {
  constexpr double kPlainKernelShare = 1.0 / 30;  // f32 does not use the tensor cores.
  const double tera = precision == DType::bf16 ? 1e12 : 1e12 * kPlainKernelShare;
  return {.gemm_flops = kGpuGemmShare * gpu.tflops * tera,
          .attention_flops = gpu.attention_tflops * tera,
          .memory_bytes = kGpuBandwidthShare * gpu.memory_gb_per_s * 1e9,
          .action_seconds = 30e-6,
          .exposed = 0.5,
          .idle_rows = 64};
}

// Round figures for one core, from `turnout bench` on Zen 3 to Zen 5 and Emerald Rapids.
double core_gflops(std::string_view instruction_set, DType precision) {
  if (precision == DType::bf16 && instruction_set == "amx") return 450;
  if (precision == DType::bf16 && instruction_set == "avx512-bf16") return 280;
  if (instruction_set == "amx" || instruction_set.starts_with("avx512")) return 140;
  return instruction_set == "avx2" ? 75 : 30;
}

Processor cpu_processor(int threads, DType precision) {
  const double flops = 1e9 * threads * core_gflops(chosen_instruction_set(), precision);
  return {.gemm_flops = flops,
          .attention_flops = flops / 2,
          // Cores share their memory channels.
          .memory_bytes = 30e9 * std::sqrt(threads),
          .action_seconds = 10e-6,
          .exposed = 1,
          .idle_rows = 4};
}

void scale_to(double gemm_flops, Processor& processor) {
  const double factor = gemm_flops / processor.gemm_flops;
  processor.gemm_flops = gemm_flops;
  processor.attention_flops *= factor;
  processor.memory_bytes *= factor;
  processor.action_seconds /= factor;
}

Speeds gpu_speeds(const GpuModel& gpu, DType precision) {
  return {.name = std::string(gpu.name),
          .processor = gpu_processor(gpu, precision),
          .within_node = {kGpuBandwidthShare * gpu.node_gb_per_s * 1e9, 0.5e-6, 15e-6},
          .between_nodes = {kGpuBandwidthShare * gpu.network_gbit_per_s * 1e9 / 8, 1e-6, 30e-6},
          .ranks_per_node = gpu.ranks_per_node};
}

// Shared memory within a node, and TCP over 10 Gbit/s Ethernet between nodes.
Speeds cpu_speeds(const Cluster& cluster, DType precision) {
  return {.name = fmt::format("{} with {}", chosen_instruction_set(),
                              plural(cluster.threads, "thread")),
          .processor = cpu_processor(cluster.threads, precision),
          .within_node = {20e9, 5e-6, 20e-6, 3},
          .between_nodes = {10e9 / 8, 20e-6, 100e-6, 8},
          .ranks_per_node = cluster.ranks};
}

}  // namespace

const GpuModel* find_gpu_model(std::string_view name) {
  const auto* found = std::ranges::find(kGpuModels, name, &GpuModel::name);
  return found == std::end(kGpuModels) ? nullptr : found;
}

const GpuModel& nearest_gpu_model(const GpuInfo& gpu) {
  std::string name = lowercase(gpu.name);
  std::erase(name, ' ');
  for (const GpuModel& model : kGpuModels) {
    if (name.find(model.name) != std::string::npos) return model;
  }
  const int family = gpu.architecture / 10;
  return *find_gpu_model(family == 10             ? "b200"
                         : family == 9            ? "h100"
                         : gpu.architecture == 80 ? "a100"
                                                  : "rtx4090");
}

std::vector<std::string> hardware_names() {
  std::vector<std::string> names{"auto", "local"};
  for (const GpuModel& model : kGpuModels) names.emplace_back(model.name);
  return names;
}

Speeds speeds_of(const HardwareConfig& hardware, DType precision, const Cluster& cluster) {
  const GpuModel* named = find_gpu_model(hardware.name);
  Speeds speeds = cluster.gpu == nullptr
                      ? cpu_speeds(cluster, precision)
                      : gpu_speeds(named != nullptr ? *named : *cluster.gpu, precision);
  speeds.host = cpu_processor(cluster.threads, precision);
  if (hardware.gflops) scale_to(*hardware.gflops * 1e9, speeds.processor);
  if (cluster.ranks_per_node > 0) speeds.ranks_per_node = cluster.ranks_per_node;
  // With nothing else said of one node, `link` can only mean what joins its ranks.
  if (hardware.link && !hardware.node_link && named == nullptr &&
      speeds.ranks_per_node >= cluster.ranks) {
    speeds.ranks_per_node = 1;
  }
  speeds.ranks_per_node = hardware.ranks_per_node.value_or(speeds.ranks_per_node);
  speeds.within_node.bytes = hardware.node_link.value_or(speeds.within_node.bytes);
  speeds.between_nodes.bytes = hardware.link.value_or(speeds.between_nodes.bytes);
  return speeds;
}

}  // namespace turnout
