#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/error.h"
#include "ops/backend.h"

namespace turnout {

/// Kinds of traffic. Between two ranks, the messages of one channel and lane are matched in the
/// order in which they were started; those of different ones never meet.
enum class Channel : std::uint8_t { control, tokens, weights, gradients, forward, backward };

/// Messages that start together and are waited for together. Every collective is one of these:
/// slices travel straight to the rank that needs them, which adds them up in a fixed order.
struct Exchange {
  std::string name{};  // For errors and traces.
  Channel channel = Channel::control;
  Index lane = 0;
  std::vector<Message> sends{}, receives{};
  /// Room for contiguous copies of the strided messages, if a DeviceLink carries them.
  Tensor staging{};
  /// For counts that the host needs from other ranks. Once the messages have arrived, the first is
  /// copied to the second, which is in pinned memory, and waiting for the exchange waits for that
  /// alone.
  std::pair<Tensor, Tensor> readback{};

  bool empty() const { return sends.empty() && receives.empty(); }

  /// Gives each message that `self` sends to itself, with where it goes.
  template <class Visit>
  void for_each_to_self(Index self, const Visit& visit) const {
    auto send = sends.begin();
    for (const Message& receive : receives) {
      if (receive.peer != self) continue;
      send = std::ranges::find(send, sends.end(), self, &Message::peer);
      expect(send != sends.end());
      visit(send++->data, receive.data);
    }
  }
};

}  // namespace turnout
