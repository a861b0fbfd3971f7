#pragma once

#include <deque>
#include <map>

#include "comm/communicator.h"

namespace turnout {

/// For each channel, the ranks that this one exchanges with. Each of them must name this one too.
using ChannelPeers = std::map<Channel, std::vector<Index>>;

/// How ranks' GPUs reach each other.
enum class PeerAccess : std::uint8_t {
  nccl,
  one_device,  // The ranks are threads on one GPU, which NCCL refuses.
};

/// While it exists, it carries a communicator's exchanges of device tensors; control messages stay
/// on the host. An exchange is one NCCL group of sends and receives. Each channel has its own
/// stream and NCCL communicator, so that its exchanges overlap with kernels and with other
/// channels'. NCCL's reductions are not used, because they choose their own order of summation.
///
/// A posted transfer is a kernel that holds SMs until its peer's runs, and CUDA may serialise any
/// two streams. So all ranks must start their exchanges in an order that would finish even if each
/// blocked the host until it was done. For pipeline stages, schedule/transfer_order.h finds one.
class DeviceLink {
 public:
  /// All ranks must construct it together. It connects all the peers at once, so that no later
  /// exchange allocates memory.
  DeviceLink(Communicator& comm, Backend& backend, const ChannelPeers& peers, PeerAccess access);
  DeviceLink(const DeviceLink&) = delete;
  DeviceLink& operator=(const DeviceLink&) = delete;
  /// It must be destroyed before the memory that its messages are in.
  ~DeviceLink();

  /// Queues the exchange after the kernels that are queued so far. Calling the result makes later
  /// kernels wait for the exchange, and the host too if it has a readback.
  std::function<void()> start(const Exchange& exchange, std::string_view timeline_track);

 private:
  struct Connection {
    std::unique_ptr<Stream> stream;
    std::unique_ptr<PeerGroup> group;
  };

  struct Posted {
    std::string name;
    double posted_at;
    std::shared_ptr<Event> done;
  };

  std::unique_ptr<PeerGroup> join(PeerAccess access);
  void transfer(const Exchange& exchange, Connection& connection) const;
  void watch(const std::stop_token& stop);
  void check();
  void abort();

  Communicator& comm_;
  Backend& backend_;
  std::shared_ptr<std::byte> greetings_;
  std::map<Channel, Connection> connections_;
  std::mutex mutex_;  // Guards `posted_`.
  std::deque<Posted> posted_;
  std::jthread watchdog_;
};

/// The room that a contiguous copy of a strided message takes in `Exchange::staging`.
constexpr Index staging_bytes(Index message_bytes) { return round_up(message_bytes, 256); }

}  // namespace turnout
