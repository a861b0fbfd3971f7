// Each test plants a bug that the emulator exists to find, beside the same code without it.

#include "emulator/emulator.h"

#include <numeric>

#include "backend/cuda/export.h"
#include "backend/cuda/launch.h"
#include "support/kernel_test.h"

namespace turnout::testing {

// Each thread passes its number to the thread a warp further on, through shared memory.
struct PassAlong {
  enum class Bug : std::uint8_t { none, no_barrier, divergent_barrier, no_wait, misaligned };
  static constexpr int kThreads = 64;

  struct Shared {
    cuda::Words numbers[kThreads];
  };

  const cuda::Words* input;
  Index* out;
  Bug bug;

  void operator()(Shared& shared) const {
    namespace simt = cuda::simt;
    const int thread = simt::thread();
    const char* source = reinterpret_cast<const char*>(input + thread);
    simt::copy_async(&shared.numbers[thread], source + (bug == Bug::misaligned ? 8 : 0), true);
    simt::commit_copies();
    if (bug != Bug::no_wait) simt::wait_for_copies<0>();
    const bool skips = bug == Bug::no_barrier || (bug == Bug::divergent_barrier && thread == 5);
    if (!skips) simt::sync_block();
    out[thread] = shared.numbers[(thread + simt::kWarp) % kThreads].at[0];
  }
};

const cuda::Exported<PassAlong> seeded_kernels;

namespace {

class EmulatedGpu {
 public:
  explicit EmulatedGpu(const std::string& options) : context(emulated_context(options)) {}

  Tensor upload(std::vector<Index> values) {
    const Tensor tensor = arena.allocate("test", DType::i64, {std::ssize(values)});
    context.backend().upload({values.data(), DType::i64, tensor.shape()}, tensor);
    return tensor;
  }

  std::vector<Index> download(const Tensor& tensor) const {
    std::vector<Index> values(tensor.elements());
    context.backend().download(tensor, {values.data(), DType::i64, tensor.shape()});
    return values;
  }

  Context context;
  Arena arena = context.new_arena();
};

std::vector<Index> passed_along(const std::string& options, PassAlong::Bug bug) {
  EmulatedGpu gpu(options);
  std::vector<Index> numbers(2 * PassAlong::kThreads + 1);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Tensor input = gpu.upload(numbers),
               out = gpu.upload(std::vector<Index>(PassAlong::kThreads));
  cuda::launch(gpu.context, {1}, PassAlong{input.data<cuda::Words>(), out.data<Index>(), bug});
  return gpu.download(out);
}

// A GPU's first failure stays, so each of these has a machine of its own.
std::string failure_of(const std::string& machine, PassAlong::Bug bug) {
  try {
    passed_along(machine, bug);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

TEST(Emulator, AMissingBarrierOrCopyWaitGivesOtherBits) {
  using enum PassAlong::Bug;
  const std::vector<Index> right = passed_along("reversed=0", none);
  EXPECT_EQ(right[1], 2 * 33);
  EXPECT_EQ(passed_along("reversed=1", none), right);
  EXPECT_NE(passed_along("reversed=0", no_barrier), right);
  EXPECT_NE(passed_along("reversed=0", no_barrier), passed_along("reversed=1", no_barrier));
  EXPECT_NE(passed_along("reversed=0", no_wait), right);
}

TEST(Emulator, ADivergentBarrierOrAMisalignedAccessFailsByName) {
  using enum PassAlong::Bug;
  const std::string divergent = failure_of("seed=101", divergent_barrier);
  EXPECT_NE(divergent.find("PassAlong, block 0: only some threads"), std::string::npos)
      << divergent;
  EXPECT_NE(failure_of("seed=102", misaligned).find("misaligned"), std::string::npos);
}

// A second stream copies a buffer that the first has filled, and the first then refills it.
Index copied_aside(const std::string& options, bool waits_for_filling, bool waits_for_copy) {
  EmulatedGpu gpu(options);
  Stream& kernels = gpu.context.backend().stream();
  const auto aside = gpu.context.backend().new_stream();
  const Tensor buffer = gpu.upload({0}), copy = gpu.upload({0});
  gpu.context.backend().synchronize();
  kernels.copy(gpu.upload({1}), buffer);
  if (waits_for_filling) aside->wait(*kernels.record(Timing::off));
  aside->copy(buffer, copy);
  const auto copied = aside->record(Timing::off);
  if (waits_for_copy) kernels.wait(*copied);
  kernels.copy(gpu.upload({2}), buffer);
  waits_for_filling ? gpu.context.backend().synchronize() : copied->wait();
  kernels.wait(*copied);
  return gpu.download(copy)[0];
}

TEST(Emulator, AMissingEventWaitOrAnEarlyReuseShows) {
  for (const char* options : {"order=late", "order=early", "order=shuffled"}) {
    EXPECT_EQ(copied_aside(options, true, true), 1) << options;
  }
  EXPECT_EQ(copied_aside("order=late", false, true), 0);
  EXPECT_EQ(copied_aside("order=late", true, false), 2);
}

TEST(Emulator, PinnedMemoryIsReadWhenItsCopyRuns) {
  EmulatedGpu gpu("order=late");
  Arena pinned = gpu.context.new_pinned_arena();
  const Tensor source = pinned.allocate("test", DType::i64, {1}), target = gpu.upload({0});
  *source.data<Index>() = 1;
  gpu.context.backend().stream().copy(source, target);
  *source.data<Index>() = 2;
  EXPECT_EQ(gpu.download(target)[0], 2);
  Index pageable = 3;
  EXPECT_THROW(gpu.context.backend().stream().copy({&pageable, DType::i64, {1}}, target),
               std::runtime_error);
}

TEST(Emulator, TheHostCannotReadDeviceMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EmulatedGpu gpu("order=early");
  const Tensor value = gpu.upload({7});
  EXPECT_EQ(gpu.download(value)[0], 7);
  EXPECT_DEATH(std::exit(*value.data<volatile Index>() == 7 ? 0 : 1), "");
}

TEST(Emulator, UploadsThatLapTheStagingRingArriveWhole) {
  EmulatedGpu gpu("order=late");
  std::vector<Index> values(cuda::StagingRing::kSegments * cuda::StagingRing::kSegmentBytes / 5);
  std::iota(values.begin(), values.end(), 0);
  EXPECT_TRUE(gpu.download(gpu.upload(values)) == values);
}

}  // namespace
}  // namespace turnout::testing
