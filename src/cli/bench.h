#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/quant_format.h"

namespace turnout::cli {

struct BenchRequest {
  std::vector<std::string> shapes;  // Each a name, or tokens,hidden,width,experts,top_k.
  std::string load = "skewed";
  DType precision = DType::bf16;
  Index threads = 0;
  Index lora_rank = 0;  // If not 0, the weights are frozen.
  std::optional<QuantFormat> quantize{};
  bool scaling = false;
};

/// The names of the shapes that are timed by default, separated by commas.
std::string shape_names();

/// Times an expert layer of each shape, forward and backward, and prints it beside the peak FLOP/s.
void bench_experts(const BenchRequest& request);
/// Times a training step on 1, 2, 4, … threads, and prints the speed-ups.
void bench_scaling(const BenchRequest& request);

}  // namespace turnout::cli
