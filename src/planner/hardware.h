#pragma once

#include <span>

#include "planner/config.h"

// What the planner assumes of processors and links. It times nothing, so that the same command on
// the same machines chooses the same layout.

namespace turnout {

/// A GPU's data sheet, with the network that it usually has.
struct GpuModel {
  std::string_view name;
  double tflops;            // Dense bf16.
  double attention_tflops;  // What FlashAttention-2's instructions reach.
  double memory_gb_per_s;
  Index memory_gib;
  double node_gb_per_s, network_gbit_per_s;  // One way, for each GPU.
  Index ranks_per_node;
};

/// Returns null for `auto` and `local`.
const GpuModel* find_gpu_model(std::string_view name);
/// The one in the GPU's name, or else one of its architecture.
const GpuModel& nearest_gpu_model(const GpuInfo& gpu);
/// The values of the `hardware` setting.
std::vector<std::string> hardware_names();

/// What one rank sustains.
struct Processor {
  double gemm_flops = 1e12, attention_flops = 1e12, memory_bytes = 1e11;  // In a second.
  double action_seconds = 0;  // To start an action's kernels.
  /// The share of the shorter of an action's arithmetic and its memory traffic that the longer
  /// does not hide.
  double exposed = 1;
  double idle_rows = 0;  // The rows by which an expert's last tile is short, on average.
};

struct Link {
  double bytes = 12.5e9;       // What a rank sends in a second.
  double message_seconds = 0;  // For each peer.
  double latency = 0;
  double copies = 0;  // The times that a byte crosses the rank's memory, on its own cores.
};

struct Speeds {
  std::string name{};
  Processor processor{}, host{};  // The second is for experts beside a GPU.
  Link within_node{}, between_nodes{};
  Index ranks_per_node = 1;
};

/// What is known of the ranks without the settings.
struct Cluster {
  const GpuModel* gpu = nullptr;  // Null on the CPU.
  int threads = 1;
  Index ranks = 1;
  Index ranks_per_node = 0;  // 0 if the ranks have not been started.
};

Speeds speeds_of(const HardwareConfig& hardware, DType precision, const Cluster& cluster);

}  // namespace turnout
