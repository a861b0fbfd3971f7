#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>

#include "core/memory.h"

// The interface between the engine and a device. As in CUDA, work on a stream runs in order, at any
// time after the call that queued it. The CPU's streams run it during that call.

namespace turnout {

struct Kernels;

/// A point in a stream, like a CUDA event.
class Event {
 public:
  virtual ~Event() = default;

  /// Does not block, and may be called from any thread.
  virtual bool is_done() = 0;
  /// Blocks the host until the stream has reached the event.
  virtual void wait() = 0;
  /// Waits for the event, and returns when the stream reached it, on the clock of `now()`. It must
  /// have been recorded with Timing::on.
  virtual double seconds() = 0;
};

enum class Timing : std::uint8_t { off, on };

class Stream {
 public:
  virtual ~Stream() = default;

  virtual std::shared_ptr<Event> record(Timing timing) = 0;
  /// Later work on this stream waits for the event. The host does not.
  virtual void wait(const Event& event) = 0;
  /// Queues a copy between views of the same shape and type, whose last axes are contiguous. Either
  /// may be in pinned memory, if both are contiguous.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
};

/// A tensor to send to rank `peer`, or to receive from it. Both ends give the same shape and type;
/// their strides may differ. The last axis is contiguous.
struct Message {
  Index peer;
  Tensor data;
};

/// One rank's end of an NCCL communicator. It has no tags: between two ranks, messages match in
/// order. A send holds its stream until the peer's receive runs, and so does a receive.
class PeerGroup {
 public:
  using Id = std::array<char, 128>;

  virtual ~PeerGroup() = default;

  /// Queues contiguous messages to and from other ranks, as one group.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives,
                        Stream& stream) = 0;
  /// Throws if a transfer has failed. Any thread may call this and `abort`.
  virtual void check() = 0;
  /// Cancels the transfers in flight, so that the streams drain. What they received is undefined.
  virtual void abort() = 0;
};

/// A device's memory, streams and kernels. Only the thread that made it may use it.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// Describes the device to the user, as "avx2 with 8 threads" or "cuda:0 (NVIDIA H100 80GB
  /// HBM3)".
  virtual std::string description(int threads) const = 0;
  virtual const Kernels& kernels() const = 0;

  /// Device memory, which kernels read and write and the host may not touch.
  virtual Memory& memory() = 0;
  /// Host memory that streams can copy to and from.
  virtual Memory& pinned_memory() = 0;

  /// The compute stream, on which kernels run.
  virtual Stream& stream() = 0;
  /// Makes a stream for communication, which has priority over the compute stream.
  virtual std::unique_ptr<Stream> new_stream() = 0;
  /// Waits for `stream()`, and throws if a kernel has met a bad id or offset.
  virtual void synchronize() = 0;

  // These copy between any contiguous host memory and `memory()`, in order with `stream()`. The
  // host's buffer is free again on return, so a download waits for the stream.
  virtual void upload(const Tensor& from, const Tensor& to) = 0;
  virtual void download(const Tensor& from, const Tensor& to) = 0;

  /// Whether messages between ranks go through a PeerGroup, and not the host's transport.
  virtual bool has_peer_groups() const { return false; }
  /// One rank makes the id, and then all join with it at once.
  virtual PeerGroup::Id new_group_id();
  virtual std::unique_ptr<PeerGroup> join_group(const PeerGroup::Id& id, Index rank, Index ranks);
};

}  // namespace turnout
