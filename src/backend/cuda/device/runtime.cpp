#include "backend/cuda/device/runtime.h"

#include <algorithm>
#include <cstring>

namespace turnout::cuda::device {
namespace {

struct Event {
  cudaEvent_t handle;
  CUcontext context;
};

const Event& event_of(EventHandle event) { return *static_cast<Event*>(event); }
cudaStream_t stream_of(StreamHandle stream) { return static_cast<cudaStream_t>(stream); }

DeviceFacts facts_of(const cudaDeviceProp& properties) {
  DeviceFacts facts{.architecture = 10 * properties.major + properties.minor,
                    .multiprocessors = properties.multiProcessorCount,
                    .total_bytes = static_cast<Index>(properties.totalGlobalMem),
                    .dense_scratch_bytes = Index{properties.major >= 9 ? 32 : 4} << 20};
  static_assert(sizeof facts.name == sizeof properties.name);
  static_assert(sizeof facts.uuid == sizeof properties.uuid);
  std::memcpy(facts.name.data(), properties.name, sizeof facts.name);
  std::memcpy(facts.uuid.data(), &properties.uuid, sizeof facts.uuid);
  return facts;
}

}  // namespace

Failure Runtime::count_devices(int& count) {
  count = 0;
  return failure_of(cudaGetDeviceCount(&count));
}

Failure Runtime::describe(int device, DeviceFacts& facts) {
  const std::scoped_lock lock(mutex_);
  if (!facts_.contains(device)) {
    int count = 0;
    if (const Failure failure = count_devices(count)) return failure;
    if (device < 0 || device >= count) {
      return fail("there is no GPU " + std::to_string(device) + "; CUDA finds " +
                  std::to_string(count) + ", numbered from 0");
    }
    cudaDeviceProp properties{};
    if (const Failure failure = failure_of(cudaGetDeviceProperties(&properties, device))) {
      return failure;
    }
    facts_[device] = facts_of(properties);
  }
  facts = facts_[device];
  return nullptr;
}

Failure Runtime::select(int device, ErrorFlag& error_flag) {
  if (const Failure failure = failure_of(cudaSetDevice(device))) return failure;
  const std::scoped_lock lock(mutex_);
  ErrorFlag& known = error_flags_[device];
  if (known.word == nullptr) {
    const DespiteCapture despite_capture;
    void* word = nullptr;
    const unsigned flags = cudaHostAllocMapped | cudaHostAllocPortable;
    if (const Failure failure = failure_of(cudaHostAlloc(&word, sizeof(Index), flags))) {
      return failure;
    }
    known.word = new (word) Index{0};
  }
  error_flag = known;
  return nullptr;
}

Failure Runtime::free_bytes(Index& bytes) {
  std::size_t free = 0, total = 0;
  const cudaError_t error = cudaMemGetInfo(&free, &total);
  bytes = static_cast<Index>(free);
  return failure_of(error);
}

Failure Runtime::allocate(MemoryKind kind, Index bytes, void*& data) {
  // CUDA gives null for no bytes, which here would mean that there is no room.
  const auto size = static_cast<std::size_t>(std::max<Index>(bytes, 1));
  const cudaError_t error = kind == MemoryKind::device
                                ? cudaMalloc(&data, size)
                                : cudaHostAlloc(&data, size, cudaHostAllocPortable);
  if (error == cudaSuccess) {
    note_owner(data);
    return nullptr;
  }
  data = nullptr;
  const Failure failure = failure_of(error);
  return error == cudaErrorMemoryAllocation ? nullptr : failure;
}

void Runtime::release(MemoryKind kind, void* data) {
  const InContext in_context(take_owner(data));
  cudaDeviceSynchronize();
  kind == MemoryKind::device ? cudaFree(data) : cudaFreeHost(data);
  cudaGetLastError();
}

Failure Runtime::create_stream(bool has_priority, StreamHandle& stream) {
  int lowest = 0, highest = 0;
  cudaStream_t created = nullptr;
  cudaError_t error = cudaDeviceGetStreamPriorityRange(&lowest, &highest);
  if (error == cudaSuccess) {
    error = cudaStreamCreateWithPriority(&created, cudaStreamNonBlocking,
                                         has_priority ? highest : lowest);
  }
  if (error == cudaSuccess) note_owner(stream = created);
  return failure_of(error);
}

void Runtime::destroy_stream(StreamHandle stream) {
  const InContext in_context(take_owner(stream));
  failure_of(cudaStreamDestroy(stream_of(stream)));
}

Failure Runtime::record(StreamHandle stream, bool is_timed, EventHandle& event) {
  cudaEvent_t handle = nullptr;
  const unsigned flags = is_timed ? cudaEventDefault : cudaEventDisableTiming;
  if (const Failure failure = failure_of(cudaEventCreateWithFlags(&handle, flags))) return failure;
  const cudaError_t error = cudaEventRecord(handle, stream_of(stream));
  if (error == cudaSuccess) {
    event = new Event{handle, current_context()};
  } else {
    cudaEventDestroy(handle);
  }
  return failure_of(error);
}

void Runtime::destroy_event(EventHandle event) {
  const InContext in_context(event_of(event).context);
  failure_of(cudaEventDestroy(event_of(event).handle));
  delete &event_of(event);
}

Failure Runtime::wait(StreamHandle stream, EventHandle event) {
  return failure_of(cudaStreamWaitEvent(stream_of(stream), event_of(event).handle, 0));
}

Failure Runtime::query(EventHandle event, bool& is_done) {
  const InContext in_context(event_of(event).context);
  const cudaError_t error = cudaEventQuery(event_of(event).handle);
  is_done = error == cudaSuccess;
  const Failure failure = failure_of(error);
  return error == cudaErrorNotReady ? nullptr : failure;
}

Failure Runtime::synchronize(EventHandle event) {
  const InContext in_context(event_of(event).context);
  return failure_of(cudaEventSynchronize(event_of(event).handle));
}

Failure Runtime::elapsed(EventHandle start, EventHandle end, double& seconds) {
  const InContext in_context(event_of(start).context);
  float milliseconds = 0;
  const cudaError_t error =
      cudaEventElapsedTime(&milliseconds, event_of(start).handle, event_of(end).handle);
  seconds = milliseconds / 1e3;
  return failure_of(error);
}

Failure Runtime::copy(void* to, const void* from, Index bytes, StreamHandle stream) {
  return failure_of(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(stream)));
}

Failure Runtime::set_bytes(void* data, int value, Index bytes, StreamHandle stream) {
  return failure_of(cudaMemsetAsync(data, value, bytes, stream_of(stream)));
}

void Runtime::note_owner(void* resource) {
  const std::scoped_lock lock(mutex_);
  owners_[resource] = current_context();
}

CUcontext Runtime::take_owner(void* resource) {
  const std::scoped_lock lock(mutex_);
  const auto entry = owners_.extract(resource);
  return entry ? entry.mapped() : nullptr;
}

}  // namespace turnout::cuda::device
