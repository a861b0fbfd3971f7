#pragma once

#include <deque>
#include <map>

#include "comm/communicator.h"

namespace turnout {

/// By channel, the ranks that this one exchanges with. Each of them must name this one too.
using ChannelPeers = std::map<Channel, std::vector<Index>>;

/// How ranks' GPUs reach each other.
enum class PeerAccess : std::uint8_t {
  nccl,
  one_device,  // The ranks are threads on one GPU, which NCCL refuses.
};

/// While it exists, it carries a communicator's exchanges of device tensors. Each channel has a
/// stream and a PeerGroup, so that its exchanges overlap with kernels and with other channels'.
///
/// A posted transfer is a kernel that spins until its peer's runs, and CUDA may serialise any two
/// streams. So all ranks must start their exchanges in an order that would finish even if each
/// blocked the host until it was done.
class DeviceLink {
 public:
  /// Collective. It connects all the peers, so that no exchange later takes memory.
  DeviceLink(Communicator& comm, Backend& backend, const ChannelPeers& peers, PeerAccess access);
  DeviceLink(const DeviceLink&) = delete;
  DeviceLink& operator=(const DeviceLink&) = delete;
  /// It must go before the memory that messages are in.
  ~DeviceLink();

  /// The exchange runs after the kernels that are queued so far. The result makes later kernels
  /// wait for it, and the host too if it has a readback.
  std::function<void()> start(const Exchange& exchange, std::string_view timeline_lane);

 private:
  struct Lane {
    std::unique_ptr<Stream> stream;
    std::unique_ptr<PeerGroup> group;
  };

  struct Posted {
    std::string name;
    double posted_at;
    std::shared_ptr<Event> done;
  };

  std::unique_ptr<PeerGroup> join(PeerAccess access);
  void transfer(const Exchange& exchange, Lane& lane) const;
  void watch(const std::stop_token& stop);
  void check();
  void abort();

  Communicator& comm_;
  Backend& backend_;
  std::shared_ptr<std::byte> greetings_;
  std::map<Channel, Lane> lanes_;
  std::mutex mutex_;  // For `posted_`.
  std::deque<Posted> posted_;
  std::jthread watchdog_;
};

/// The room that a contiguous copy of a strided message takes in `Exchange::staging`.
constexpr Index staging_bytes(Index message_bytes) { return round_up(message_bytes, 256); }

}  // namespace turnout
