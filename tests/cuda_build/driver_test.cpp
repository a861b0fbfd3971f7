// The built library, as far as each call gets with no GPU in sight.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include "backend/cuda/gemm/instances.h"
#include "backend/cuda/launch.h"
#include "backend/cuda/strided_copy.h"
#include "cuda_build/mocks.h"

namespace turnout::testing {
namespace {

using namespace cuda;

OpenDriver* opener() {
  // The addresses here are made up, so no GPU may see them.
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  void* library = dlopen(TURNOUT_LIBRARY, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<OpenDriver*>(dlsym(library, kOpenDriverSymbol));
}

Driver& real_driver() {
  Driver* driver = nullptr;
  if (const Failure failure = opener()(kDriverVersion, &driver)) throw std::runtime_error(failure);
  return *driver;
}

std::string no_gpu() {
  int count = 0;
  return text_of(real_driver().count_devices(count));
}

GroupedGemm grouped_product(int instance, float beta) {
  constexpr int kMoreSmsThanAnyGpu = 256;
  const GroupProblems problems{address<std::int32_t>(1), address<void*>(2), address<void*>(3),
                               address<void*>(4),        address<Index>(5), address<Index>(6),
                               address<Index>(7)};
  return {instance, 4096, kMoreSmsThanAnyGpu, 0, problems, 1, beta};
}

std::string outcome_of(const GroupedGemm& gemm, Index scratch_bytes) {
  ::testing::internal::CaptureStderr();  // CUTLASS prints each tensor map that fails.
  const Failure failure = real_driver().run(gemm, {address(8), scratch_bytes}, nullptr);
  ::testing::internal::GetCapturedStderr();
  return text_of(failure);
}

TEST(Driver, RefusesAnotherVersion) {
  Driver* driver = nullptr;
  EXPECT_PRED2(mentions, opener()(kDriverVersion - 1, &driver), "another version");
}

TEST(Driver, SaysWhatIsMissing) {
  const bool has_driver = dlopen("libcuda.so.1", RTLD_NOW) != nullptr;
  EXPECT_PRED2(mentions, no_gpu().c_str(), has_driver ? "finds no GPU" : "no NVIDIA driver");
  DeviceFacts facts;
  ErrorFlag error_flag;
  void* data = nullptr;
  const std::string expected = no_gpu();
  EXPECT_EQ(text_of(real_driver().describe(0, facts)), expected);
  EXPECT_EQ(text_of(real_driver().select(0, error_flag)), expected);
  EXPECT_EQ(text_of(real_driver().load_kernels()), expected);
  EXPECT_EQ(text_of(real_driver().allocate(MemoryKind::device, 1, data)), expected);
}

TEST(Driver, FindsAKernelByTheHostsNameForItAndNamesItInAFailure) {
  const ForEach<StridedCopy<Words>> kernel{};
  KernelLaunch call = launch_of(kernel, {});
  const std::string failure = text_of(real_driver().launch(call, nullptr));
  EXPECT_TRUE(failure.starts_with("turnout::cuda::ForEach<turnout::cuda::StridedCopy")) << failure;
  EXPECT_TRUE(failure.ends_with(no_gpu())) << failure;
  call.argument_bytes += 8;
  EXPECT_PRED2(mentions, real_driver().launch(call, nullptr), "from other sources");
  EXPECT_PRED2(mentions, real_driver().launch(launch_of(0, {}), nullptr), "from other sources");
}

TEST(Driver, CutlassAcceptsOverwritingAndAccumulatingWithinTheHostsScratch) {
  for (const int instance : {TURNOUT_BUILT_INSTANCES}) {
    // The first thing that needs a GPU, which comes after the checks.
    const std::string end =
        kInstances.at(instance).architecture == kPortable ? no_gpu() : "a tensor map could not";
    for (const float beta : {0.F, 1.F}) {
      const GroupedGemm gemm = grouped_product(instance, beta);
      const std::string outcome = outcome_of(gemm, scratch_bytes_of(gemm));
      EXPECT_TRUE(outcome.starts_with("CUTLASS " + std::to_string(instance) + ": " + end))
          << outcome;
    }
  }
}

TEST(Driver, CutlassIsAskedBeforeItRuns) {
  for (const int instance : {TURNOUT_BUILT_INSTANCES}) {
    if (kInstances.at(instance).architecture == kPortable) continue;
    GroupedGemm gemm = grouped_product(instance, 1);
    EXPECT_PRED2(mentions, outcome_of(gemm, 256).c_str(), "bytes of scratch");
    gemm.problems.out = nullptr;
    EXPECT_PRED2(mentions, outcome_of(gemm, scratch_bytes_of(gemm)).c_str(), "refuses");
  }
}

TEST(Driver, AnInstanceThatIsLeftOutSaysWhatWasBuilt) {
  EXPECT_PRED2(mentions, outcome_of(grouped_product(kInstances.size(), 0), 0).c_str(),
               "only for sm_80, sm_90, sm_100");
}

TEST(Driver, ASortReportsItsFailure) {
  for (const int key_bytes : {4, 8}) {
    const RadixSort sort{
        address(1), address<std::uint32_t>(2), address(3), address<std::uint32_t>(4), 100, 20,
        key_bytes};
    const std::string failure =
        text_of(real_driver().run(sort, {address(5), scratch_bytes_of(sort)}, nullptr));
    EXPECT_TRUE(failure.starts_with("CUB's sort: ")) << failure;
  }
}

}  // namespace
}  // namespace turnout::testing
