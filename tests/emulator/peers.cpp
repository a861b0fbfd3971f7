#include "emulator/peers.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <random>
#include <set>
#include <thread>

#include "core/clock.h"

namespace turnout::emulator {

// One direction between two ranks. The sender fills it, and the receiver empties it.
struct Peers::Wire {
  static constexpr Index kBytes = Index{128} << 10;

  std::atomic<Index> filled;
  std::atomic<bool> is_wanted;
  Index message_bytes;
  char data[kBytes];
};

struct Peers::Room {
  std::atomic<int> joined;
  Wire wires[1];  // The mapping continues to ranks² of them.
};

void Peers::make_id(std::array<char, 128>& id) {
  std::random_device random;
  std::snprintf(id.data(), id.size(), "/turnout-emulator-%d-%08x%08x", getpid(), random(),
                random());
}

Peers::Peers(const std::array<char, 128>& id, int rank, int ranks)
    : rank_(rank), ranks_(ranks), bytes_(sizeof(Room) + sizeof(Wire) * ranks * ranks) {
  constexpr double kSecondsToJoin = 300;
  const int file = shm_open(id.data(), O_CREAT | O_RDWR, 0600);
  void* room = file >= 0 && ftruncate(file, static_cast<off_t>(bytes_)) == 0
                   ? mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                   : MAP_FAILED;
  close(file);
  if (room == MAP_FAILED) {
    failure = "NCCL: the emulator cannot map shared memory";
    return;
  }
  room_ = static_cast<Room*>(room);
  ++room_->joined;
  for (const double start = now(); room_->joined < ranks && failure == nullptr;) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    if (now() - start > kSecondsToJoin) failure = "NCCL: not all ranks joined";
  }
  shm_unlink(id.data());
}

Peers::~Peers() {
  if (room_ != nullptr) munmap(room_, bytes_);
}

Peers::Wire& Peers::wire(int from, int to) const { return (&room_->wires[0])[from * ranks_ + to]; }

bool Peers::send(Moving& message, FunctionRef<void()> open) {
  const auto& [is_send, peer, data, bytes] = message.transfer;
  Wire& out = wire(rank_, peer);
  if (out.filled > 0) return false;
  if (message.moved == bytes) return message.is_done = true;
  const Index piece = std::min(Wire::kBytes, bytes - message.moved);
  open();
  std::memcpy(out.data, static_cast<const char*>(data) + message.moved, piece);
  out.message_bytes = bytes;
  out.filled = piece;
  message.moved += piece;
  return true;
}

bool Peers::receive(Moving& message, FunctionRef<void()> open) {
  const auto& [is_send, peer, data, bytes] = message.transfer;
  Wire& in = wire(peer, rank_);
  const Index piece = in.filled;
  in.is_wanted = piece == 0;
  if (piece == 0) return false;
  if (in.message_bytes != bytes) {
    failure = "NCCL: a send and its receive have different sizes";
    return true;
  }
  open();
  std::memcpy(static_cast<char*>(data) + message.moved, in.data, piece);
  in.filled = 0;
  message.moved += piece;
  message.is_done = message.moved == bytes;
  return true;
}

bool Peers::advance(std::span<Moving> group, FunctionRef<void()> open) {
  bool has_moved = false;
  std::set<std::pair<bool, int>> busy;
  for (Moving& message : group) {
    if (message.is_done || busy.contains({message.transfer.is_send, message.transfer.peer}))
      continue;
    has_moved |= message.transfer.is_send ? send(message, open) : receive(message, open);
    if (!message.is_done) busy.emplace(message.transfer.is_send, message.transfer.peer);
  }
  return has_moved;
}

bool Peers::is_awaited() const {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (wire(peer, rank_).filled > 0 || wire(rank_, peer).is_wanted) return true;
  }
  return false;
}

}  // namespace turnout::emulator
