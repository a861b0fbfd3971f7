#pragma once

#include <map>
#include <mutex>

#include "backend/cuda/device/driver_api.h"

namespace turnout::cuda::device {

/// The part of the driver that is CUDA's runtime: devices, memory, streams, events and copies.
class Runtime : public Driver {
 public:
  Failure count_devices(int& count) final;
  Failure describe(int device, DeviceFacts& facts) final;
  Failure select(int device, ErrorFlag& error_flag) final;

  Failure free_bytes(Index& bytes) final;
  Failure allocate(MemoryKind kind, Index bytes, void*& data) final;
  void release(MemoryKind kind, void* data) final;

  Failure create_stream(bool has_priority, StreamHandle& stream) final;
  void destroy_stream(StreamHandle stream) final;
  Failure record(StreamHandle stream, bool is_timed, EventHandle& event) final;
  void destroy_event(EventHandle event) final;
  Failure wait(StreamHandle stream, EventHandle event) final;
  Failure query(EventHandle event, bool& is_done) final;
  Failure synchronize(EventHandle event) final;
  Failure elapsed(EventHandle start, EventHandle end, double& seconds) final;

  Failure copy(void* to, const void* from, Index bytes, StreamHandle stream) final;
  Failure set_bytes(void* data, int value, Index bytes, StreamHandle stream) final;

 private:
  void note_owner(void* resource);
  CUcontext take_owner(void* resource);

  std::mutex mutex_;
  /// A cache: every call from PyTorch asks, and CUDA is slow to answer.
  std::map<int, DeviceFacts> facts_;
  std::map<int, ErrorFlag> error_flags_;
  /// The context of each allocation and stream, which any thread may release.
  std::map<void*, CUcontext> owners_;
};

}  // namespace turnout::cuda::device
