#pragma once

#include <mutex>
#include <span>

#include "backend/cuda/device/failure.h"
#include "backend/cuda/device/nccl_api.h"

namespace turnout::cuda::device {

/// NCCL's version and path, or why it could not be loaded.
std::string nccl_description();
Failure new_nccl_id(Nccl::Id& id);

/// One rank's end of an NCCL communicator. Aborting frees a communicator, so no other call may be
/// inside NCCL at that time. The communicator is therefore non-blocking: each call is short and
/// holds the mutex, and waiting is done without it.
class Peers {
 public:
  Peers() = default;
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  /// Leaves in the background, once what was queued has been sent.
  ~Peers();

  Failure join(const Nccl::Id& id, int rank, int ranks, int multiprocessors);
  /// Returns when the transfers are on the stream.
  Failure exchange(std::span<const PeerTransfer> transfers, cudaStream_t stream);
  Failure check();
  /// Aborts in the background, and returns at once.
  void abort();

 private:
  Failure poll(bool& is_busy);
  Failure settle();

  std::mutex mutex_;
  Nccl::Communicator* communicator_ = nullptr;  // Null once aborted.
  int device_ = 0;
  cudaEvent_t last_exchange_ = nullptr;  // NCCL runs a communicator's exchanges in order.
  bool has_failed_ = false;
};

}  // namespace turnout::cuda::device
