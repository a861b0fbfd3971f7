#include "backend/self_check.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <map>

#include "backend/check/trial.h"
#include "backend/cuda/gemm/instances.h"
#include "backend/cuda/gpu.h"
#include "backend/factory.h"
#include "emulator/emulator.h"
#include "ops/elementwise.h"
#include "support/kernel_test.h"

// These run on the emulator's default machine, which protects its memory and runs work late.

namespace turnout::testing {
namespace {

KernelUse tiny_model() {
  return {.exchanges_tokens = true,
          .hidden = 72,
          .expert_width = 40,
          .experts = 8,
          .heads = 4,
          .kv_heads = 2,
          .head_dim = 16,
          .value_dim = 16,
          .rope_dim = 16,
          .router = {.top_k = 2},
          .vocabulary = 259};
}

// It uses every kernel that only some families do.
KernelUse tiny_hybrid(bool has_delta_rule) {
  KernelUse use = tiny_model();
  use.activation = kClampedSwiGlu;
  use.has_expert_biases = use.has_sinks = use.has_pointwise = true;
  use.logit_soft_cap = 30;
  use.convolution_taps = 4;
  use.recurrence = {4, 2, 8, 12, has_delta_rule};
  use.quant_formats = {has_delta_rule ? kQuantized4Bit
                                      : QuantFormat{CodeType::e4m3, DType::f32, 16, 32}};
  use.has_quantized_moments = true;
  return use;
}

FastKernels fast_kernels_of(const Context& gpu) { return cuda::Gpu::of(gpu).fast(); }

std::vector<std::string> warnings_of_check(Context& gpu, const KernelUse& use = tiny_model()) {
  std::vector<std::string> lines;
  check_gpu_kernels(gpu, use,
                    Log::of_lines([&](std::string_view line) { lines.emplace_back(line); }));
  return lines;
}

void expect_to_pass(const KernelUse& use, const GpuRequest& request = {}) {
  Context gpu = emulated_context("", request);
  const Index free = free_gpu_bytes(gpu);
  EXPECT_EQ(warnings_of_check(gpu, use), std::vector<std::string>());
  EXPECT_EQ(fast_kernels_of(gpu), request.fast);
  EXPECT_EQ(free_gpu_bytes(gpu), free);
}

TEST(SelfCheck, SoundKernelsPassAndTheMemoryIsFreed) { expect_to_pass(tiny_model()); }

TEST(SelfCheck, SlowRealModelsPass) {
  expect_to_pass({.hidden = 2048,
                  .expert_width = 768,
                  .experts = 128,
                  .heads = 32,
                  .kv_heads = 4,
                  .head_dim = 128,
                  .value_dim = 128,
                  .rope_dim = 128,
                  .router = {.top_k = 8, .normalize = true},
                  .vocabulary = 151936});
  expect_to_pass({.hidden = 7168,
                  .expert_width = 2048,
                  .experts = 256,
                  .heads = 128,
                  .kv_heads = 128,
                  .head_dim = 192,
                  .value_dim = 128,
                  .rope_dim = 64,
                  .lora_rank = 16,
                  .router = {.top_k = 8,
                             .score = RoutingOptions::Score::sigmoid,
                             .groups = 8,
                             .top_groups = 4,
                             .group_best = 2,
                             .normalize = true},
                  .vocabulary = 129280});
}

TEST(SelfCheck, OtherKindsOfModelPass) {
  KernelUse tuned = tiny_model(), dense = tiny_model();
  tuned.lora_rank = 4;
  tuned.hidden = 70;
  tuned.head_dim = 24;
  tuned.rope_dim = 8;
  tuned.has_lora_dropout = true;
  expect_to_pass(tuned);
  dense.precision = DType::f32;
  dense.experts = 0;
  expect_to_pass(dense);
  KernelUse recurrent = tiny_hybrid(false);
  recurrent.heads = 0;
  recurrent.has_sinks = false;
  expect_to_pass(recurrent);
}

TEST(SelfCheck, EveryGroupedGemmOfAnArchitectureIsReached) {
  for (const int architecture : {80, 90, 100}) {
    Context gpu = emulated_context("", {.architecture = architecture});
    emulator::take_statistics();
    for (const std::string& name : list_kernel_cases(tiny_model())) {
      if (!name.starts_with("grouped")) continue;
      EXPECT_EQ(check_kernel_case(gpu, tiny_model(), name), std::nullopt) << name;
    }
    const auto launched = emulator::take_statistics().kernels;
    for (std::size_t i = 0; i < cuda::kInstances.size(); ++i) {
      EXPECT_EQ(launched.contains("CUTLASS " + std::to_string(i)),
                cuda::kInstances[i].architecture == architecture);
    }
  }
}

TEST(SelfCheck, AFastKernelThatFailsIsSwitchedOff) {
  struct Breakage {
    std::string options, name;
    FastKernels left;
  };
  for (const auto& [options, name, left] :
       {Breakage{"broken=cuBLASLt", "dense", {.dense = false}},
        Breakage{"broken=CUTLASS,refuses=1", "grouped", {.grouped = false}},
        Breakage{"broken=Mma", "attention", {.attention = false}}}) {
    Context gpu = emulated_context(options);
    const Index free = free_gpu_bytes(gpu);
    KernelUse use = tiny_model();
    use.trains = false;
    const std::vector<std::string> lines = warnings_of_check(gpu, use);
    ASSERT_EQ(lines.size(), 1) << options;
    EXPECT_TRUE(lines[0].starts_with("warning: ")) << lines[0];
    EXPECT_NE(lines[0].find("the fast " + name + " kernel"), std::string::npos) << lines[0];
    EXPECT_EQ(fast_kernels_of(gpu), left);
    EXPECT_EQ(free_gpu_bytes(gpu), free);
  }
}

TEST(SelfCheck, APlainKernelThatFailsStopsTheRun) {
  for (const auto& [options, words] :
       {std::pair{"broken=NormForward", "rms_norm_forward: normalized[0] is -nan where the CPU"},
        {"broken=NormForward,refuses=1", "rms_norm_forward: CUDA: too many resources"},
        {"broken=ScalePack", "use device=cpu"}}) {
    Context gpu = emulated_context(options);
    const Index free = free_gpu_bytes(gpu);
    EXPECT_TRUE(refuses([&] { warnings_of_check(gpu); }, words));
    EXPECT_EQ(free_gpu_bytes(gpu), free);
  }
}

TEST(SelfCheck, AFaultNamesItsOperationAndTheWayAroundIt) {
  // An illegal access is sticky, so each run takes a machine of its own.
  static int seed = 0;
  for (const char* words : {"checking project stopped the GPU (CUDA: an illegal memory access",
                            "TURNOUT_PLAIN_KERNELS=dense,grouped,attention"}) {
    Context gpu = emulated_context("broken=cuBLASLt,faults=1,seed=" + std::to_string(++seed));
    EXPECT_TRUE(refuses([&] { warnings_of_check(gpu); }, words));
  }
}

TEST(SelfCheck, TheEnvironmentLeavesFastKernelsAside) {
  setenv("TURNOUT_PLAIN_KERNELS", "attention,dense", 1);
  const FastKernels left{.dense = false, .attention = false};
  EXPECT_EQ(fast_kernels_of(emulated_context("")), left);
  EXPECT_EQ(fast_kernels_of(nominal_gpu_context({})), left);
  std::vector<std::byte> workspace;
  run_on_stream(
      {.kind = GpuKind::emulator}, nullptr,
      [&](Index bytes) { return workspace.resize(bytes), workspace.data(); },
      [&](Context& context) { EXPECT_EQ(fast_kernels_of(context), left); });
  setenv("TURNOUT_PLAIN_KERNELS", "dense,cutlass", 1);
  EXPECT_TRUE(refuses([] { emulated_context(""); }, "no fast kernel is named 'cutlass'"));
  unsetenv("TURNOUT_PLAIN_KERNELS");
}

// What a trial finds when the GPU, and not the CPU, also does `mischief` to its input and output.
std::string finding_after(const std::function<void(Context&, Tensor, Tensor)>& mischief) {
  const auto body = [&](check::Trial& trial) {
    const Tensor input = trial.input(DType::f32, {1000});
    const Tensor out = trial.output("out", DType::f32, {1001});
    Context& context = trial.context();
    copy(context, input, out.slice(0, 0, 1000));
    if (out.device() == Device::cuda && !context.is_dry_run()) mischief(context, input, out);
  };
  check::Trial reference(cpu_context(1), DType::f32, check::Trial::Aim::compare, body);
  check::Trial trial(emulated_context(""), DType::f32, check::Trial::Aim::compare, body);
  reference.perform(body);
  trial.perform(body);
  return trial.difference_from(reference).value_or("nothing");
}

TEST(SelfCheck, StrayWritesAndSmallErrorsAreFound) {
  const auto writing = [](bool is_input, Index at) {
    return finding_after([=](Context& context, const Tensor& input, const Tensor& out) {
      fill(context, {(is_input ? input : out).data<float>() + at, DType::f32, {1}, Device::cuda},
           2);
    });
  };
  EXPECT_EQ(writing(true, -1), "it wrote before its first buffer");
  EXPECT_EQ(writing(true, 5), "it changed an input");
  EXPECT_EQ(writing(false, 1001), "it wrote into the gap after out");
  EXPECT_TRUE(writing(false, 1000).starts_with("out[1000] is 2 where"));
  const auto scaling = [](float factor) {
    return finding_after([=](Context& context, const Tensor& /*input*/, const Tensor& out) {
      scale_in_place(context, out.slice(0, 0, 1000), factor);
    });
  };
  EXPECT_EQ(scaling(1 + 1e-6F), "nothing");
  EXPECT_TRUE(scaling(1 + 1e-4F).starts_with("out["));
}

TEST(SelfCheck, EveryKindOfRouterPasses) {
  using Options = RoutingOptions;
  Context gpu = emulated_context("");
  KernelUse use = tiny_model();
  use.experts = 64;
  for (int i = 0; i < 20; ++i) {
    use.router = {.top_k = 2 + i % 7,
                  .score = static_cast<Options::Score>(i % 2),
                  .noise = static_cast<Options::Noise>(i / 2 % 4),
                  .groups = i % 3 == 0 ? 8 : 1,
                  .top_groups = i % 3 == 0 ? 4 : 1,
                  .group_best = i % 3 == 0 ? 2 : 1,
                  .capacity_factor = i < 15 ? 1 : INFINITY,
                  .drop_policy = static_cast<Options::DropPolicy>(i % 5),
                  .normalize = i % 4 > 1,
                  .balance_loss = static_cast<Options::BalanceLoss>(i / 3 % 4)};
    for (const char* name : {"route_forward.bias", "route_backward", "mix_residual_backward"}) {
      EXPECT_EQ(check_kernel_case(gpu, use, name), std::nullopt) << name << " " << i;
    }
  }
}

TEST(SelfCheck, ACaseIsTimedBesideItsWork) {
  Context gpu = emulated_context("");
  const KernelTiming copy = time_kernel_case(gpu, tiny_model(), "copy", 100);
  EXPECT_EQ(copy.bytes, 100 * 72 * (4 + 2));
  EXPECT_GT(copy.seconds, 0);
  EXPECT_EQ(time_kernel_case(gpu, tiny_model(), "grouped_forward", 100).flops,
            2 * (100 * 2) * (2 * 40) * 72);
  EXPECT_TRUE(refuses([&] { time_kernel_case(gpu, tiny_model(), "cpoy", 1); }, "'cpoy'"));
}

TEST(SelfCheck, SlowEveryCaseCanBeTimed) {
  Context gpu = emulated_context("");
  for (const std::string& name : list_kernel_cases(tiny_model())) {
    const KernelTiming timing = time_kernel_case(gpu, tiny_model(), name, 20);
    EXPECT_TRUE(timing.seconds > 0 && timing.bytes > 0) << name;
  }
}

[[noreturn]] void exit_with_whether_any_fails(Context gpu, const KernelUse& use,
                                              const std::vector<std::string>& names) {
  const auto fails = [&](const std::string& name) {
    return check_kernel_case(gpu, use, name).has_value();
  };
  std::_Exit(std::ranges::any_of(names, fails) ? 1 : 0);
}

// Some kernels make addresses for the next. Without them, that one makes an illegal access, which a
// GPU reports and which ends the emulator's process.
bool is_noticed(int status) {
  return ::testing::ExitedWithCode(1)(status) || ::testing::KilledBySignal(SIGSEGV)(status);
}

// Only the cases that launch a kernel are run with it broken.
void expect_any_broken_kernel_to_show(const KernelUse& use, const GpuRequest& request) {
  std::map<std::string, std::vector<std::string>> cases_of_kernels;
  Context sound = emulated_context("", request);
  emulator::take_statistics();
  for (const std::string& name : list_kernel_cases(use)) {
    ASSERT_EQ(check_kernel_case(sound, use, name), std::nullopt) << name;
    for (const std::string& kernel : emulator::take_statistics().kernels) {
      cases_of_kernels[kernel].push_back(name);
    }
  }
  EXPECT_GT(cases_of_kernels.size(), 40);
  for (const auto& [kernel, names] : cases_of_kernels) {
    std::string option = "broken=" + kernel;
    std::ranges::replace(option, ',', ';');
    EXPECT_EXIT(exit_with_whether_any_fails(emulated_context(option, request), use, names),
                is_noticed, "")
        << kernel;
  }
}

TEST(SelfCheckDeathTest, SlowAnyBrokenKernelShows) {
  expect_any_broken_kernel_to_show(tiny_model(), {});
  KernelUse use = tiny_hybrid(true);
  use.hidden = 1030;
  use.expert_width = 12;
  use.lora_rank = 4;
  use.has_lora_dropout = true;
  use.vocabulary = 2051;
  use.router.noise = RoutingOptions::Noise::gaussian;
  use.router.capacity_factor = 1;
  expect_any_broken_kernel_to_show(use, {.fast = {false, false, false}});
}

}  // namespace
}  // namespace turnout::testing
