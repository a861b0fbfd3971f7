#pragma once

#include <array>

#include "backend/cuda/views.h"

// The boundary between the CUDA back end and libturnout_cuda.so. No exception or allocation crosses
// it. The back end has three parts:
//
//   - The .cpp files outside device/ are in every build, and take every decision: which kernel,
//     its grid, its workspace. So `turnout plan` needs no GPU.
//   - Kernels are structs in headers, written in the names of simt.h and listed by a .cu file.
//     nvcc compiles them for the library, and the host compiler for the emulator.
//   - device/ is the library's Driver, which only calls CUDA, cuBLASLt, CUTLASS, CUB and NCCL.
//     tests/emulator is a second Driver.
//
// Group sizes, capacities and losses stay on the device, and the host reads a step's totals once,
// before the update. With expert parallelism it also reads the counts of each dispatch, because
// NCCL takes sizes from the host.

namespace turnout::cuda {

/// Null for success; else the cause, which lasts until this thread's next call.
using Failure = const char*;
using StreamHandle = void*;
using EventHandle = void*;
using GroupHandle = void*;

struct DeviceFacts {
  std::array<char, 256> name{};
  std::array<char, 16> uuid{};
  int architecture = 0;  // 90 for compute capability 9.0.
  int multiprocessors = 0;
  Index total_bytes = 0;
  /// cuBLASLt's workspace for each GEMM. Its manual asks for 32 MiB from Hopper on, else 4 MiB.
  Index dense_scratch_bytes = 0;
};

enum class MemoryKind : std::uint8_t { device, pinned };

struct Grid {
  Index x = 1, y = 1, z = 1;
};

struct KernelLaunch {
  const char* name;  // The kernel's KernelEntry::name.
  const void* arguments;
  int argument_bytes;
  Grid grid;
};

/// Memory for a library's own use, on a boundary of 256 bytes. The host gives a bound that needs no
/// GPU, so that a plan does not; a library that needs more fails.
struct Scratch {
  void* data = nullptr;
  Index bytes = 0;
};

/// In BLAS's terms, where matrices are column-major:
/// c [m, n] = alpha · op(a) [m, k] · op(b) [k, n] + beta · c, summed in f32. Every pointer and
/// every column is on a boundary of 16 bytes. bf16 inputs give either output, and f32 ones f32.
struct DenseGemm {
  bool transposes_a, transposes_b;
  Index m, n, k;
  DType input, output;
  const void *a, *b;
  void* c;
  Index lda, ldb, ldc;
  float alpha, beta;
  int multiprocessors;  // The number of SMs that cuBLASLt should size its grid for.
};

/// The arrays that CUTLASS reads on the GPU, each with an entry for every group.
struct GroupProblems {
  std::int32_t* shapes;  // m, n, k
  void **a, **b, **out;
  Index *a_strides, *b_strides, *out_strides;  // In elements.
};

/// For each group, out = alpha · a · bᵀ + beta · out. `instance` is a row of gemm/instances.h.
struct GroupedGemm {
  int instance, groups;
  int multiprocessors = 0, device = 0;
  GroupProblems problems;
  float alpha, beta;
};

/// A stable sort of pairs by the lowest `bits` of the keys, which have 4 or 8 bytes.
struct RadixSort {
  const void* keys;
  const std::uint32_t* values;
  void* sorted_keys;
  std::uint32_t* sorted_values;
  int count, bits, key_bytes = 4;
};

/// CUTLASS's workspace holds each SM's tensor maps. Blackwell's kernels have a set for each stage,
/// and need the most.
constexpr Index scratch_bytes_of(const GroupedGemm& gemm) {
  return Index{gemm.multiprocessors} * 16 * 1024;
}
/// CUB's workspace holds a second copy of the pairs, the look-back tables and the histograms.
constexpr Index scratch_bytes_of(const RadixSort& sort) {
  return Index{sort.count} * (sort.key_bytes + 4 + 8) + (Index{1} << 20);
}

struct PeerTransfer {
  bool is_send;
  int peer;
  void* data;
  Index bytes;
};

/// Calls act on the device that this thread last selected. Those that take a stream do not wait.
class Driver {
 public:
  Driver() = default;
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  /// These two make no CUDA context, so they take no memory on any GPU.
  virtual Failure count_devices(int& count) = 0;
  virtual Failure describe(int device, DeviceFacts& facts) = 0;
  /// Makes the device current, and gives its error flag. It may be called during graph capture.
  virtual Failure select(int device, ErrorFlag& error_flag) = 0;
  /// Loads our kernels, CUTLASS's and CUB's, so that no first use takes memory or waits for the
  /// GPU. cuBLASLt is started too, if it is there, but loads each of its kernels when that is first
  /// used. Fails if this build has no code for the device.
  virtual Failure load_kernels() = 0;
  /// The versions and paths of the driver and of the libraries that are loaded, a line each.
  virtual const char* versions() = 0;

  virtual Failure free_bytes(Index& bytes) = 0;
  /// Allocates on a boundary of 256 bytes. If memory is exhausted, it succeeds and gives null.
  virtual Failure allocate(MemoryKind kind, Index bytes, void*& data) = 0;
  /// Waits for the device, and then frees the memory.
  virtual void release(MemoryKind kind, void* data) = 0;

  /// The stream does not synchronise with the default stream.
  virtual Failure create_stream(bool has_priority, StreamHandle& stream) = 0;
  virtual void destroy_stream(StreamHandle stream) = 0;
  /// Makes an event and records it. Any thread may then use it, whatever its device.
  virtual Failure record(StreamHandle stream, bool is_timed, EventHandle& event) = 0;
  virtual void destroy_event(EventHandle event) = 0;
  virtual Failure wait(StreamHandle stream, EventHandle event) = 0;
  virtual Failure query(EventHandle event, bool& is_done) = 0;
  virtual Failure synchronize(EventHandle event) = 0;
  /// Measures the time between two timed events that are done.
  virtual Failure elapsed(EventHandle start, EventHandle end, double& seconds) = 0;

  /// Queues a copy, of which each side is device or pinned memory.
  virtual Failure copy(void* to, const void* from, Index bytes, StreamHandle stream) = 0;
  virtual Failure set_bytes(void* data, int value, Index bytes, StreamHandle stream) = 0;
  virtual Failure launch(const KernelLaunch& kernel, StreamHandle stream) = 0;
  virtual Failure run(const DenseGemm& gemm, Scratch scratch, StreamHandle stream) = 0;
  virtual Failure run(const GroupedGemm& gemm, Scratch scratch, StreamHandle stream) = 0;
  virtual Failure run(const RadixSort& sort, Scratch scratch, StreamHandle stream) = 0;

  // The remaining calls go to NCCL, which the first of them loads. PeerGroup in ops/backend.h gives
  // the rules.
  virtual Failure new_group_id(std::array<char, 128>& id) = 0;
  /// Waits for all the ranks. The group's kernels take at most `multiprocessors` SMs.
  virtual Failure join_group(const std::array<char, 128>& id, int rank, int ranks,
                             int multiprocessors, GroupHandle& group) = 0;
  /// The first transfer in each direction between two ranks connects them, so it waits for the
  /// peer.
  virtual Failure exchange(GroupHandle group, const PeerTransfer* transfers, int count,
                           StreamHandle stream) = 0;
  virtual Failure check_group(GroupHandle group) = 0;
  /// Ends what is in flight. Any thread may call it, once or more; `leave_group` must still follow.
  virtual void abort_group(GroupHandle group) = 0;
  /// Frees the group without waiting for the other ranks.
  virtual void leave_group(GroupHandle group) = 0;
};

/// Raise this with any change to the types in this file.
constexpr int kDriverVersion = 3;
/// The one symbol of libturnout_cuda.so, and of the emulator. The driver lasts until exit.
constexpr const char* kOpenDriverSymbol = "turnout_open_driver";
using OpenDriver = Failure(int version, Driver** driver);

}  // namespace turnout::cuda
