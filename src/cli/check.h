#pragma once

#include <string>
#include <vector>

#include "core/dtype.h"
#include "planner/device_setting.h"

namespace turnout::cli {

struct CheckRequest {
  std::vector<std::string> cases;  // Empty means all.
  std::string shape = "granite-1b";
  DeviceSetting device{.is_auto = false, .gpu = GpuKind::cuda};
  DType precision = DType::bf16;
  Index lora_rank = 0;
  Index tokens = 16384;  // The number of tokens when timing.
  bool lists = false, times = false, as_json = false;
};

std::vector<std::string> check_shape_names();

/// Prints a line for each case as it ends, and then throws if any has failed.
void check_kernels_on_gpu(const CheckRequest& request);

}  // namespace turnout::cli
