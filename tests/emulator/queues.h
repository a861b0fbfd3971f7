#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "core/integers.h"

// Emulated streams, and the choice of when their work runs. The caller holds the emulator's lock.

namespace turnout::emulator {

/// When queued work runs. A correct program gives the same bits in all three orders.
enum class Order : std::uint8_t {
  late,      // Only when the host or another GPU waits, and only what that wait depends on.
  early,     // During the call that queues it, which for a transfer waits for the peer.
  shuffled,  // In a seeded order that the events allow.
};

struct Queue;

/// A place in a stream: after its first `count` pieces of work.
struct Mark {
  std::shared_ptr<Queue> queue{};
  Index count = 0;

  bool is_reached() const;
};

enum class Progress : std::uint8_t { none, some, done };

struct Work {
  std::function<Progress()> run{};  // Absent for a wait.
  Mark after{};
};

struct Queue {
  int device = 0;
  std::deque<Work> waiting{};
  Index done = 0, needed = 0;
};

class Queues {
 public:
  Queues(Order order, unsigned seed) : order_(order), random_(seed) {}

  std::shared_ptr<Queue> add(int device);
  static Mark push(const std::shared_ptr<Queue>& queue, Work work);
  /// The end of each of a device's streams.
  std::vector<Mark> ends_on(int device) const;

  static void need(const Mark& mark);
  /// Runs what is needed, as far as it can. Returns whether anything ran.
  bool advance();
  /// When shuffled, sometimes runs work that nobody waits for.
  void run_some();

 private:
  static bool step(Queue& queue);

  Order order_;
  std::mt19937 random_;
  std::vector<std::shared_ptr<Queue>> queues_;
};

}  // namespace turnout::emulator
