#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda/driver.h"
#include "core/function_ref.h"

namespace turnout::emulator {

/// One rank of an NCCL communicator, over shared memory, so its peers may be threads or processes.
/// Nothing is buffered: a send ends only when its receive has taken the last byte.
class Peers {
 public:
  struct Moving {
    cuda::PeerTransfer transfer;
    Index moved = 0;
    bool is_done = false;
  };

  static void make_id(std::array<char, 128>& id);

  /// Waits for all the ranks. On failure, `failure` is set.
  Peers(const std::array<char, 128>& id, int rank, int ranks);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers();

  /// Moves what can move without waiting, and returns whether anything did. It calls `open` before
  /// it touches a message.
  bool advance(std::span<Moving> group, FunctionRef<void()> open);
  /// Whether another rank's GPU is waiting for this one.
  bool is_awaited() const;
  bool is_peer(int rank) const { return rank >= 0 && rank < ranks_ && rank != rank_; }

  cuda::Failure failure = nullptr;

 private:
  struct Wire;
  struct Room;

  Wire& wire(int from, int to) const;
  bool send(Moving& message, FunctionRef<void()> open);
  bool receive(Moving& message, FunctionRef<void()> open);

  int rank_, ranks_;
  std::size_t bytes_;
  Room* room_ = nullptr;
};

}  // namespace turnout::emulator
