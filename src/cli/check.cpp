#include "cli/check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "backend/factory.h"
#include "backend/self_check.h"
#include "core/error.h"
#include "core/plural.h"
#include "io/json.h"

namespace turnout::cli {
namespace {

struct ModelShape {
  std::string_view name;
  Index hidden, expert_width, experts, heads, kv_heads, head_dim, value_dim, rope_dim, vocabulary;
  RoutingOptions router;
  decltype(KernelUse::recurrence) recurrence{};
  bool is_like_gpt_oss = false;  // It has sinks, and clamped experts with biases.
  float logit_soft_cap = 0;
};

constexpr RoutingOptions kTopEight{.top_k = 8, .normalize = true};
constexpr RoutingOptions kGroupedSigmoid{.top_k = 8,
                                         .score = RoutingOptions::Score::sigmoid,
                                         .groups = 8,
                                         .top_groups = 4,
                                         .group_best = 2,
                                         .normalize = true,
                                         .scale = 2.5F};

constexpr std::array<ModelShape, 9> kModelShapes{
    {{"granite-1b", 1024, 512, 32, 16, 8, 64, 64, 64, 49155, kTopEight},
     {"qwen3-30b", 2048, 768, 128, 32, 4, 128, 128, 128, 151936, kTopEight},
     {"deepseek-v3", 7168, 2048, 256, 128, 128, 192, 128, 64, 129280, kGroupedSigmoid},
     {"qwen3.5-35b",
      2048,
      512,
      256,
      16,
      2,
      256,
      256,
      64,
      248320,
      kTopEight,
      {32, 16, 128, 128, true}},
     {"gpt-oss-20b",
      2880,
      2880,
      32,
      64,
      8,
      64,
      64,
      64,
      201088,
      {.top_k = 4, .normalize = true},
      {},
      true},
     {"gemma-4-26b", 2816, 704, 128, 16, 2, 512, 512, 512, 262144, kTopEight, {}, false, 30},
     {"granite-4-tiny",
      1536,
      512,
      64,
      12,
      4,
      128,
      128,
      0,
      100352,
      {.top_k = 6, .normalize = true},
      {48, 1, 128, 64}},
     {"toy", 72, 40, 8, 2, 1, 16, 16, 16, 259, {.top_k = 2}},
     {"toy-hybrid",
      72,
      40,
      8,
      2,
      1,
      16,
      16,
      16,
      259,
      {.top_k = 2},
      {2, 1, 16, 16, true},
      true,
      30}}};

KernelUse use_for(const CheckRequest& request) {
  const ModelShape& shape = *std::ranges::find(kModelShapes, request.shape, &ModelShape::name);
  return {.precision = request.precision,
          .exchanges_tokens = true,
          .hidden = shape.hidden,
          .expert_width = shape.expert_width,
          .experts = shape.experts,
          .heads = shape.heads,
          .kv_heads = shape.kv_heads,
          .head_dim = shape.head_dim,
          .value_dim = shape.value_dim,
          .rope_dim = shape.rope_dim,
          .lora_rank = request.lora_rank,
          .has_lora_dropout = request.lora_rank > 0,
          .router = shape.router,
          .vocabulary = shape.vocabulary,
          .activation = shape.is_like_gpt_oss ? kClampedSwiGlu : Activation{},
          .has_expert_biases = shape.is_like_gpt_oss,
          .has_sinks = shape.is_like_gpt_oss,
          .has_pointwise = shape.recurrence.heads > 0 || shape.logit_soft_cap > 0,
          .logit_soft_cap = shape.logit_soft_cap,
          .convolution_taps = shape.recurrence.heads > 0 ? 4 : 0,
          .recurrence = shape.recurrence,
          .quant_formats = {{CodeType::e2m1, DType::u8, 1, 32},
                            {CodeType::e4m3, DType::f32, 128, 128},
                            {CodeType::int4, DType::bf16, 1, 32},
                            kQuantized8Bit,
                            kQuantized4Bit},
          .has_quantized_moments = true};
}

std::vector<std::string> chosen_cases(const CheckRequest& request) {
  const std::vector<std::string> all = list_kernel_cases(use_for(request));
  for (const std::string& name : request.cases) {
    require(std::ranges::count(all, name) > 0, "no case is named '{:.80}'; --list gives them",
            name);
  }
  return request.cases.empty() ? all : request.cases;
}

Context open_gpu(const DeviceSetting& device, bool is_fast) {
  require(device.is_auto || device.gpu, "device is cpu, but this checks a GPU against the CPU");
  const GpuKind kind = device.gpu.value_or(GpuKind::cuda);
  const int index = device.index.value_or(0);
  const Index count = std::ssize(list_gpus(kind));
  require(index < count, "there is no GPU {}: the last is {}", index, count - 1);
  return gpu_context({.kind = kind, .index = index, .fast = {is_fast, is_fast, is_fast}},
                     default_thread_count());
}

// The peak is measured with cuBLASLt, even where the cases take the fallback GEMM.
GpuPeaks peaks_for(const CheckRequest& request) {
  Context gpu = open_gpu(request.device, true);
  return measure_gpu_peaks(gpu, request.precision,
                           request.device.gpu == GpuKind::emulator ? 128 : 8192);
}

// Each line is flushed at once, so that a crash or a hang shows which case it was in.
void print_line(const CheckRequest& request, const Json& fields, const std::string& text) {
  fmt::print("{}\n",
             request.as_json ? fields.dump(-1, ' ', false, Json::error_handler_t::replace) : text);
  std::fflush(stdout);
}

void print_heading(const CheckRequest& request, const std::string& device, const GpuPeaks& peaks) {
  Json fields{{"device", device}};
  std::string text =
      fmt::format("{} in {} on {}", request.shape, name_of(request.precision), device);
  if (request.times) {
    fields.update({{"ceiling_tflops", 1e-12 * peaks.flops_per_second},
                   {"ceiling_gb_per_s", 1e-9 * peaks.bytes_per_second}});
    text += fmt::format(
        ", {}\nA large GEMM reaches {:.1f} TFLOP/s, and a large copy {:.0f} GB/s\n"
        "{:42} {:>9} {:>8} {:>7} {:>11} {:>6}",
        plural(request.tokens, "token"), 1e-12 * peaks.flops_per_second,
        1e-9 * peaks.bytes_per_second, "case", "ms", "TFLOP/s", "GB/s", "roofline ms", "share");
  }
  print_line(request, fields, text);
}

// The roofline is the time of the arithmetic or of the memory traffic, whichever is longer.
void print_timing(const CheckRequest& request, const std::string& name, const KernelTiming& timing,
                  const GpuPeaks& peaks) {
  const auto [seconds, flops, bytes] = timing;
  const double roofline = std::max(flops / peaks.flops_per_second, bytes / peaks.bytes_per_second);
  const double tflops = 1e-12 * flops / seconds, gigabytes = 1e-9 * bytes / seconds;
  print_line(request,
             {{"case", name},
              {"seconds", seconds},
              {"tflops", tflops},
              {"gb_per_s", gigabytes},
              {"roofline_seconds", roofline}},
             fmt::format("{:42} {:9.3f} {:8.1f} {:7.0f} {:11.3f} {:5.0f}%", name, 1e3 * seconds,
                         tflops, gigabytes, 1e3 * roofline, 100 * roofline / seconds));
}

// Prints the result of a case that succeeds. Otherwise it returns what went wrong.
std::optional<std::string> run_case(Context& gpu, const CheckRequest& request,
                                    const std::string& name, const GpuPeaks& peaks) try {
  const KernelUse use = use_for(request);
  if (request.times) {
    print_timing(request, name, time_kernel_case(gpu, use, name, request.tokens), peaks);
    return {};
  }
  const std::optional<std::string> failure = check_kernel_case(gpu, use, name);
  if (!failure) print_line(request, {{"case", name}}, "passed " + name);
  return failure;
} catch (const std::exception& error) {
  return error.what();
}

}  // namespace

std::vector<std::string> check_shape_names() {
  std::vector<std::string> names;
  names.reserve(kModelShapes.size());
  for (const ModelShape& shape : kModelShapes) names.emplace_back(shape.name);
  return names;
}

void check_kernels_on_gpu(const CheckRequest& request) {
  const std::vector<std::string> names = chosen_cases(request);
  if (request.lists) {
    for (const std::string& name : names) print_line(request, {{"case", name}}, name);
    return;
  }
  const GpuPeaks peaks = request.times ? peaks_for(request) : GpuPeaks{};
  // As in a run, f32 takes only the fallback kernels.
  Context gpu = open_gpu(request.device, request.precision == DType::bf16);
  print_heading(request, gpu.backend().description(0), peaks);

  std::vector<std::string> failed;
  std::size_t done = 0;
  while (done < names.size() && (failed.empty() || !is_gpu_stopped(gpu))) {
    const std::string& name = names[done++];
    const std::optional<std::string> failure = run_case(gpu, request, name, peaks);
    if (!failure) continue;
    failed.push_back(name);
    print_line(request, {{"case", name}, {"failure", *failure}},
               fmt::format("FAILED {}: {}", name, *failure));
  }
  if (failed.empty()) return;
  throw std::runtime_error(fmt::format(
      "{} of {} failed: {}{}", failed.size(), plural(std::ssize(names), "case"),
      fmt::join(failed, ", "),
      done == names.size()
          ? ""
          : fmt::format("; that stopped the GPU, so {} did not run", names.size() - done)));
}

}  // namespace turnout::cli
