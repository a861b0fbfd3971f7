#pragma once

#include "core/notify.h"
#include "ops/context.h"
#include "ops/gate_options.h"

namespace turnout {

/// What decides which kernels a run uses.
struct KernelUse {
  DType precision = DType::bf16;
  bool trains = true;
  bool exchanges_tokens = false;  // With other ranks' experts.
  Index hidden = 0, expert_width = 0, experts = 0;
  Index heads = 0, kv_heads = 0, head_dim = 0, value_dim = 0, rope_dim = 0;
  Index lora_rank = 0;
  GateOptions gate{};
};

/// Runs each kernel that such a run uses on small inputs, on a GPU and on the CPU, and compares
/// them. A fast kernel that fails is switched off in `gpu`, with a warning that names it. If a
/// plain one fails, it throws.
void check_gpu_kernels(Context& gpu, const KernelUse& use, const Notify& notify);

}  // namespace turnout
