#pragma once

#include <array>

#include "backend/cuda/views.h"

// All that libturnout_cuda.so does: it makes CUDA's, cuBLASLt's, CUTLASS's, CUB's and NCCL's calls.
// Every decision is taken on this side, where it runs against the emulator too. No exception or
// allocation crosses this boundary.

namespace turnout::cuda {

/// Null for success; else the cause, which lasts until this thread's next call.
using Failure = const char*;
using StreamHandle = void*;
using EventHandle = void*;
using GroupHandle = void*;

struct DeviceFacts {
  std::array<char, 256> name{};
  std::array<char, 16> uuid{};
  int architecture = 0;  // As 90 for 9.0.
  int multiprocessors = 0;
  Index total_bytes = 0;
  /// What cuBLASLt gets for each product: its manual asks for 32 MiB from Hopper on, else 4 MiB.
  Index dense_scratch_bytes = 0;
};

enum class MemoryKind : std::uint8_t { device, pinned };

struct Grid {
  Index x = 1, y = 1, z = 1;
};

struct KernelLaunch {
  const char* name;  // As in export.h.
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
struct DenseProduct {
  bool transposes_a, transposes_b;
  Index m, n, k;
  DType input, output;
  const void *a, *b;
  void* c;
  Index lda, ldb, ldc;
  float alpha, beta;
  int multiprocessors;  // That it should be sized for.
};

/// The arrays that CUTLASS reads on the GPU, each with an entry for every group.
struct GroupProblems {
  std::int32_t* shapes;  // m, n, k
  void **a, **b, **out;
  Index *a_strides, *b_strides, *out_strides;  // In elements.
};

/// For each group, out = alpha · product + beta · out, with a row of gemm/instances.h.
struct GroupedProduct {
  int instance, groups;
  int multiprocessors = 0, device = 0;
  GroupProblems problems;
  float alpha, beta;
};

/// Stable, by the lowest `bits` of the keys, which have 4 or 8 bytes.
struct RadixSort {
  const void* keys;
  const std::uint32_t* values;
  void* sorted_keys;
  std::uint32_t* sorted_values;
  int count, bits, key_bytes = 4;
};

/// Each SM's tensor maps. Blackwell's kernels have a set for each stage, and need the most.
constexpr Index scratch_bytes_of(const GroupedProduct& product) {
  return Index{product.multiprocessors} * 16 * 1024;
}
/// A second copy of the pairs, the tiles' look-back tables, and the histograms.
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
  /// Gives the device's one flag. It may be called while a graph is being captured.
  virtual Failure select(int device, FaultFlag& fault) = 0;
  /// Loads our kernels, CUTLASS's and CUB's, so that no first use takes memory or waits for the
  /// GPU. cuBLASLt is started too, if it is there, but loads each of its kernels when that is first
  /// used. Fails if this build has no code for the device.
  virtual Failure load_kernels() = 0;
  /// The versions and paths of the driver and of the libraries that are loaded, a line each.
  virtual const char* versions() = 0;

  virtual Failure free_bytes(Index& bytes) = 0;
  /// On a boundary of 256 bytes. With no room, it succeeds and gives null.
  virtual Failure allocate(MemoryKind kind, Index bytes, void*& data) = 0;
  /// Waits for the device.
  virtual void release(MemoryKind kind, void* data) = 0;

  /// It does not synchronise with the default stream.
  virtual Failure create_stream(bool has_priority, StreamHandle& stream) = 0;
  virtual void destroy_stream(StreamHandle stream) = 0;
  /// Makes an event and records it. Any thread may then use it, whatever its device.
  virtual Failure record(StreamHandle stream, bool is_timed, EventHandle& event) = 0;
  virtual void destroy_event(EventHandle event) = 0;
  virtual Failure wait(StreamHandle stream, EventHandle event) = 0;
  virtual Failure query(EventHandle event, bool& is_done) = 0;
  virtual Failure synchronize(EventHandle event) = 0;
  /// Between two timed events that are done.
  virtual Failure elapsed(EventHandle start, EventHandle end, double& seconds) = 0;

  /// Each side is device or pinned memory.
  virtual Failure copy(void* to, const void* from, Index bytes, StreamHandle stream) = 0;
  virtual Failure set_bytes(void* data, int value, Index bytes, StreamHandle stream) = 0;
  virtual Failure launch(const KernelLaunch& kernel, StreamHandle stream) = 0;
  virtual Failure run(const DenseProduct& product, Scratch scratch, StreamHandle stream) = 0;
  virtual Failure run(const GroupedProduct& product, Scratch scratch, StreamHandle stream) = 0;
  virtual Failure run(const RadixSort& sort, Scratch scratch, StreamHandle stream) = 0;

  // NCCL, which the first of these loads. ops/backend.h's PeerGroup gives the rules.
  virtual Failure new_group_id(std::array<char, 128>& id) = 0;
  /// Waits for all the ranks. The group's kernels take at most `multiprocessors`.
  virtual Failure join_group(const std::array<char, 128>& id, int rank, int ranks,
                             int multiprocessors, GroupHandle& group) = 0;
  /// The first in each direction between two ranks connects them, so it waits for the peer's call.
  virtual Failure exchange(GroupHandle group, const PeerTransfer* transfers, int count,
                           StreamHandle stream) = 0;
  virtual Failure check_group(GroupHandle group) = 0;
  /// Ends what is in flight. Any thread may call it, once or more; `leave_group` must still follow.
  virtual void abort_group(GroupHandle group) = 0;
  /// It does not wait for the other ranks.
  virtual void leave_group(GroupHandle group) = 0;
};

/// Raise it with any change to these types.
constexpr int kDriverVersion = 3;
/// The one symbol of libturnout_cuda.so, and of the emulator. The driver lasts until exit.
constexpr const char* kOpenDriverSymbol = "turnout_open_driver";
using OpenDriver = Failure(int version, Driver** driver);

}  // namespace turnout::cuda
