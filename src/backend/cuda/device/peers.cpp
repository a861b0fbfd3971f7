#include "backend/cuda/device/peers.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <functional>
#include <thread>
#include <utility>

namespace turnout::cuda::device {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr Failure kAborted = "NCCL: the communicator was aborted";
// How long a rank that leaves lets its peers take what it has queued, and how long NCCL then gets.
constexpr auto kTimeToDrain = 60s, kTimeToClose = 5s;

const Nccl& nccl() {
  static const auto* one = new Nccl;
  return *one;
}

std::string version_text(int version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

int nccl_version() {
  int version = 0;
  nccl().version(&version);
  return version;
}

Failure missing_nccl() {
  if (!nccl().library.failure().empty()) return nccl().library.failure().c_str();
  if (nccl_version() >= Nccl::kOldestVersion) return nullptr;
  return fail(nccl().library.path() + " is older than " + version_text(Nccl::kOldestVersion) +
              "; upgrade it");
}

Failure nccl_failure(Nccl::Result result) {
  if (result == Nccl::kSuccess || result == Nccl::kInProgress) return nullptr;
  const std::string warning = nccl().last_warning(nullptr);
  return fail(std::string("NCCL: ") + nccl().result_text(result) + (warning.empty() ? "" : ": ") +
              warning);
}

/// Communicators are closed on threads of their own. Closing one waits for the other ranks of this
/// machine, and frees memory, which waits for every kernel: even one of a communicator that the
/// caller would abort next.
class Closings {
 public:
  static Closings& all() {
    static auto* one = new Closings;
    return *one;
  }

  void start(int device, Clock::duration patience, const std::function<void()>& close) {
    // Handlers run in reverse, so this one runs before those that CUDA and NCCL have registered.
    [[maybe_unused]] static const int registered = std::atexit([] { all().wait(); });
    {
      const std::scoped_lock lock(mutex_);
      ++pending_;
      deadline_ = std::max(deadline_, Clock::now() + patience);
    }
    const auto work = [this, device, close] {
      cudaSetDevice(device);
      close();
      const std::scoped_lock lock(mutex_);
      if (--pending_ == 0) deadline_ = {};
      finished_.notify_all();
    };
    try {
      std::thread(work).detach();
    } catch (const std::system_error&) {
      work();
    }
  }

  void wait() {
    std::unique_lock lock(mutex_);
    finished_.wait_until(lock, Clock::time_point(deadline_), [&] { return pending_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable finished_;
  int pending_ = 0;
  Clock::time_point deadline_;
};

bool drains(cudaEvent_t event) {
  const auto deadline = Clock::now() + kTimeToDrain;
  cudaError_t state = cudaSuccess;
  while ((state = cudaEventQuery(event)) == cudaErrorNotReady && Clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
  return state == cudaSuccess;
}

}  // namespace

std::string nccl_description() {
  if (const Failure failure = missing_nccl()) return failure;
  return version_text(nccl_version()) + ", " + nccl().library.path();
}

Failure new_nccl_id(Nccl::Id& id) {
  if (const Failure failure = missing_nccl()) return within("NCCL", failure);
  return nccl_failure(nccl().new_id(&id));
}

Peers::~Peers() {
  if (has_failed_) abort();
  if (last_exchange_ == nullptr) return;
  // A send that is done here may still be on its way. Destroying delivers it; aborting would not.
  Closings::all().start(device_, kTimeToClose + (communicator_ != nullptr ? kTimeToDrain : 0s),
                        [communicator = communicator_, event = last_exchange_] {
                          if (communicator != nullptr) {
                            (drains(event) ? nccl().destroy : nccl().abort)(communicator);
                          }
                          cudaEventDestroy(event);
                        });
}

Failure Peers::join(const Nccl::Id& id, int rank, int ranks, int multiprocessors) {
  if (const Failure failure = missing_nccl()) return within("NCCL", failure);
  // A communicator that is still closing would wait for this one's kernels.
  Closings::all().wait();
  cudaError_t error = cudaGetDevice(&device_);
  if (error == cudaSuccess) {
    error = cudaEventCreateWithFlags(&last_exchange_, cudaEventDisableTiming);
  }
  if (error != cudaSuccess) return failure_of(error);
  // For sends, NCCL rounds its blocks up to a power of two. Its clusters of four would need four
  // free SMs side by side, where the GEMMs' clusters leave pairs.
  const auto blocks = std::bit_floor(static_cast<unsigned>(std::max(multiprocessors, 1)));
  Nccl::Config config{.blocking = 0, .cluster_size = 2, .most_blocks = static_cast<int>(blocks)};
  const Failure failure = nccl_failure(nccl().join(&communicator_, ranks, id, rank, &config));
  has_failed_ = failure != nullptr;
  return failure != nullptr ? failure : settle();
}

Failure Peers::exchange(std::span<const PeerTransfer> transfers, cudaStream_t stream) {
  {
    const std::scoped_lock lock(mutex_);
    if (communicator_ == nullptr) return kAborted;
    Failure failure = nccl_failure(nccl().start_group());
    if (failure != nullptr) return failure;
    for (const auto& [is_send, peer, data, bytes] : transfers) {
      if (bytes == 0 || failure != nullptr) continue;
      failure = nccl_failure(
          is_send ? nccl().send(data, bytes, Nccl::kBytes, peer, communicator_, stream)
                  : nccl().receive(data, bytes, Nccl::kBytes, peer, communicator_, stream));
    }
    // The group must end even after a failure, or this thread's next one would nest in it.
    const Nccl::Result ended = nccl().end_group();
    if (failure == nullptr) failure = nccl_failure(ended);
    has_failed_ |= failure != nullptr;
    if (failure != nullptr) return failure;
  }
  if (const Failure failure = settle()) return failure;
  return failure_of(cudaEventRecord(last_exchange_, stream));
}

Failure Peers::check() {
  bool is_busy = false;
  return poll(is_busy);
}

void Peers::abort() {
  const std::scoped_lock lock(mutex_);
  if (Nccl::Communicator* communicator = std::exchange(communicator_, nullptr)) {
    Closings::all().start(device_, kTimeToClose, [communicator] { nccl().abort(communicator); });
  }
}

Failure Peers::poll(bool& is_busy) {
  const std::scoped_lock lock(mutex_);
  if (communicator_ == nullptr) return kAborted;
  Nccl::Result state = Nccl::kSuccess;
  const Nccl::Result asked = nccl().state(communicator_, &state);
  const Failure failure = nccl_failure(asked != Nccl::kSuccess ? asked : state);
  has_failed_ |= failure != nullptr;
  is_busy = state == Nccl::kInProgress;
  return failure;
}

// Waits for a non-blocking call, which takes microseconds to launch and seconds to connect.
Failure Peers::settle() {
  for (const auto began = Clock::now();;) {
    bool is_busy = false;
    if (const Failure failure = poll(is_busy)) return failure;
    if (!is_busy) return nullptr;
    Clock::now() - began < 1ms ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
  }
}

}  // namespace turnout::cuda::device
