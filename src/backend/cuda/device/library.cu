#include <cuda.h>

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <map>
#include <mutex>
#include <string>

#include "backend/cuda/device/instance.h"
#include "built_instances.h"

namespace turnout::cuda {
namespace {

constexpr Index kBlockThreads = 256;

template <class AnyStep>
__global__ void __launch_bounds__(kBlockThreads) run_step(const AnyStep step, Index count) {
  for (Index i = blockIdx.x * kBlockThreads + threadIdx.x; i < count;
       i += gridDim.x * kBlockThreads)
    step(i);
}

template <int... kNumbers>
struct Instances {
  static bool agree_on_layouts() { return (BuiltInstance<kNumbers>::agrees_on_layouts() && ...); }

  static const char* run(const ProductLaunch& launch, Scratch& scratch, cudaStream_t stream) {
    const char* failure = "this build leaves out that kernel; run 'make cuda'";
    ((launch.instance == kNumbers ? failure = BuiltInstance<kNumbers>::run(launch, scratch, stream)
                                  : nullptr),
     ...);
    return failure;
  }
};
using Built = Instances<TURNOUT_BUILT_INSTANCES>;

// The first call may come while a graph is being captured, which otherwise forbids allocating.
cudaError_t allocate_flag(FaultFlag& flag) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  void* word = nullptr;
  const cudaError_t error =
      cudaHostAlloc(&word, sizeof(Index), cudaHostAllocMapped | cudaHostAllocPortable);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (error == cudaSuccess) *(flag.word = static_cast<Index*>(word)) = 0;
  return error;
}

cudaError_t describe(int device, DeviceFacts& facts) {
  int major = 0, minor = 0;
  for (const auto& [value, attribute] :
       {std::pair(&major, cudaDevAttrComputeCapabilityMajor),
        {&minor, cudaDevAttrComputeCapabilityMinor},
        {&facts.multiprocessors, cudaDevAttrMultiProcessorCount}}) {
    if (const cudaError_t error = cudaDeviceGetAttribute(value, attribute, device);
        error != cudaSuccess)
      return error;
  }
  facts.architecture = 10 * major + minor;
  return allocate_flag(facts.fault);
}

class CudaBackend : public Backend {
 public:
  const char* select(int device, DeviceFacts& facts) override {
    const cudaError_t error = cudaSetDevice(device);
    if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
      static const std::string message = "no NVIDIA driver for CUDA " +
                                         std::to_string(CUDART_VERSION / 1000) +
                                         " is installed; install or upgrade it";
      return message.c_str();
    }
    if (error != cudaSuccess) return failure_of(error);
    const std::scoped_lock lock(mutex_);
    DeviceFacts& known = devices_[device];
    const char* failure =
        known.fault.word == nullptr ? failure_of(describe(device, known)) : nullptr;
    facts = known;
    return failure;
  }

  const char* run(const Step& step, void* stream) override {
    std::visit([stream](const auto& each) { start(each, static_cast<cudaStream_t>(stream)); },
               step);
    return failure_of(cudaGetLastError());
  }

  const char* run(const ProductLaunch& product, Scratch& scratch, void* stream) override {
    return Built::run(product, scratch, static_cast<cudaStream_t>(stream));
  }

  const char* run(const SortLaunch& sort, Scratch& scratch, void* stream) override {
    auto bytes = static_cast<std::size_t>(scratch.bytes);
    const cudaError_t error = cub::DeviceRadixSort::SortPairs(
        scratch.data, bytes, sort.keys, sort.sorted_keys, sort.values, sort.sorted_values,
        sort.count, 0, sort.bits, static_cast<cudaStream_t>(stream));
    scratch.bytes = static_cast<Index>(bytes);
    return failure_of(error);
  }

 private:
  template <class AnyStep>
  static void start(const AnyStep& step, cudaStream_t stream) {
    const auto blocks =
        static_cast<unsigned>(std::min<Index>(ceil_div(step.count(), kBlockThreads), 1 << 20));
    run_step<<<blocks, kBlockThreads, 0, stream>>>(step, step.count());
  }

  std::mutex mutex_;
  std::map<int, DeviceFacts> devices_;
};

}  // namespace
}  // namespace turnout::cuda

// CUTLASS calls this directly. Linking the driver for it would turn its absence into a loader's
// error.
extern "C" CUresult cuDriverGetVersion(int* version) {
  return cudaDriverGetVersion(version) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

extern "C" __attribute__((visibility("default"))) const char* turnout_open_cuda(
    int version, turnout::cuda::Backend** backend) {
  using namespace turnout::cuda;
  if (version != kBackendVersion)
    return "libturnout_cuda.so is from another version; build it again";
  if (!Built::agree_on_layouts())
    return "this CUTLASS lays its arguments out otherwise; build with 4.3";
  static CudaBackend one;
  *backend = &one;
  return nullptr;
}
