#include <cstdlib>
#include <memory>

#include "backend/cuda/device/dense.h"
#include "backend/cuda/device/grouped.h"
#include "backend/cuda/device/own_kernels.h"
#include "backend/cuda/device/peers.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/device/sort.h"

namespace turnout::cuda::device {
namespace {

std::string driver_description() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0) return "none";
  return "for CUDA " + cuda_version_text(version) + ", " + path_of_loaded("libcuda.so.1");
}

class CudaDriver final : public Runtime {
 public:
  Failure load_kernels() override {
    int device = 0;
    DeviceFacts facts;
    if (const Failure failure = failure_of(cudaGetDevice(&device))) return failure;
    if (const Failure failure = describe(device, facts)) return failure;
    std::unique_lock all(mutex_);
    Loading& loading = loadings_[device];
    all.unlock();
    // Kernels are loaded once for each device, because loading waits for other ranks' queued work.
    const std::scoped_lock lock(loading.mutex);
    if (loading.is_done) return nullptr;
    Failure failure = load_instances(facts.architecture);
    if (failure == nullptr) failure = load_own_kernels();
    if (failure == nullptr) failure = load_sort_kernels(*this);
    if (failure == nullptr) failure = load_cublas();
    loading.is_done = failure == nullptr;
    return failure;
  }

  const char* versions() override {
    thread_local std::string text;
    text = "driver: " + driver_description() + "\nkernels: CUDA " +
           cuda_version_text(CUDART_VERSION) +
           ", for " TURNOUT_BUILT_FOR "\ncuBLASLt: " + cublas_description() +
           "\nNCCL: " + nccl_description();
    return text.c_str();
  }

  Failure launch(const KernelLaunch& kernel, StreamHandle stream) override {
    return launch_own_kernel(kernel, static_cast<cudaStream_t>(stream));
  }

  Failure run(const DenseGemm& gemm, Scratch scratch, StreamHandle stream) override {
    return run_dense(gemm, scratch, static_cast<cudaStream_t>(stream));
  }

  Failure run(const GroupedGemm& gemm, Scratch scratch, StreamHandle stream) override {
    return run_grouped(gemm, scratch, static_cast<cudaStream_t>(stream));
  }

  Failure run(const RadixSort& sort, Scratch scratch, StreamHandle stream) override {
    return run_sort(sort, scratch, static_cast<cudaStream_t>(stream));
  }

  Failure new_group_id(std::array<char, 128>& id) override { return new_nccl_id(id); }

  Failure join_group(const std::array<char, 128>& id, int rank, int ranks, int multiprocessors,
                     GroupHandle& group) override {
    auto peers = std::make_unique<Peers>();
    if (const Failure failure = peers->join(id, rank, ranks, multiprocessors)) return failure;
    group = peers.release();
    return nullptr;
  }

  Failure exchange(GroupHandle group, const PeerTransfer* transfers, int count,
                   StreamHandle stream) override {
    return peers_of(group).exchange(std::span(transfers, count), static_cast<cudaStream_t>(stream));
  }

  Failure check_group(GroupHandle group) override { return peers_of(group).check(); }
  void abort_group(GroupHandle group) override { peers_of(group).abort(); }
  void leave_group(GroupHandle group) override { delete &peers_of(group); }

 private:
  struct Loading {
    std::mutex mutex;
    bool is_done = false;
  };

  static Peers& peers_of(GroupHandle group) { return *static_cast<Peers*>(group); }

  std::mutex mutex_;
  std::map<int, Loading> loadings_;
};

Driver* start_driver() {
  // Streams share 8 hardware queues by default, and a receive that waits holds up all of its queue.
  // CUDA reads this when it starts.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  return new CudaDriver;
}

}  // namespace
}  // namespace turnout::cuda::device

extern "C" __attribute__((visibility("default"))) turnout::cuda::Failure turnout_open_driver(
    int version, turnout::cuda::Driver** driver) {
  using namespace turnout::cuda;
  if (version != kDriverVersion)
    return "libturnout_cuda.so is from another version; build it again";
  if (!device::instances_agree_on_layouts()) {
    return "this CUTLASS lays its arguments out otherwise; build with 4.3";
  }
  static Driver* const one = device::start_driver();
  *driver = one;
  return nullptr;
}
