#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/log.h"
#include "ops/activation.h"
#include "ops/context.h"
#include "ops/quant_format.h"
#include "ops/routing_options.h"

// Checks a GPU's kernels against the CPU's, and times them. check/ has the cases.

namespace turnout {

/// What decides which kernels a run uses.
struct KernelUse {
  DType precision = DType::bf16;
  bool trains = true;
  bool exchanges_tokens = false;  // Whether the run uses expert parallelism.
  Index hidden = 0, expert_width = 0, experts = 0;
  Index heads = 0, kv_heads = 0, head_dim = 0, value_dim = 0, rope_dim = 0;
  Index lora_rank = 0;
  bool has_lora_dropout = false;
  RoutingOptions router{};
  Index vocabulary = 49155;

  // What only some families have. `heads` is 0 in a model with no attention.
  Activation activation{};
  bool has_expert_biases = false, has_sinks = false, has_pointwise = false;
  float logit_soft_cap = 0;
  Index convolution_taps = 0;
  struct {
    Index heads = 0, key_heads = 0, key_dim = 0, value_dim = 0;
    bool has_delta_rule = false;
  } recurrence{};

  std::vector<QuantFormat> quant_formats{};  // One for each type of code.
  bool has_quantized_moments = false;
  bool decodes = true;
};

/// Runs each kernel that such a run uses on small inputs, on a GPU and on the CPU, and compares
/// them. A fast kernel that fails is switched off in `gpu`, with a warning that names it. If a
/// fallback kernel fails, or an illegal access spoils the CUDA context, it throws an InputError. It
/// frees all the device memory that it takes.
void check_gpu_kernels(Context& gpu, const KernelUse& use, const Log& log);

/// The names of the cases that `check_gpu_kernels` runs, in its order.
std::vector<std::string> list_kernel_cases(const KernelUse& use);

/// Runs one case with the fast kernels that `gpu` has on. Returns what went wrong, if anything did.
std::optional<std::string> check_kernel_case(Context& gpu, const KernelUse& use,
                                             std::string_view name);

struct KernelTiming {
  double seconds = 0;  // The median of several calls.
  double flops = 0;    // Only GEMMs are counted.
  double bytes = 0;    // The least that must cross the memory bus: each input and output once.
};

/// Times one case at the model's real sizes, on `tokens` tokens in sequences of at most 4,096.
KernelTiming time_kernel_case(Context& gpu, const KernelUse& use, std::string_view name,
                              Index tokens);

struct GpuPeaks {
  double flops_per_second = 0;
  double bytes_per_second = 0;  // Both reads and writes count.
};

/// Measures the peak FLOP/s with a GEMM of [side, side] matrices, and the peak bandwidth with a
/// copy of f32 [2 · side, side].
GpuPeaks measure_gpu_peaks(Context& gpu, DType precision, Index side);

/// Whether an illegal access has stopped the GPU. CUDA then fails every call until the process
/// ends.
bool is_gpu_stopped(Context& gpu);

}  // namespace turnout
