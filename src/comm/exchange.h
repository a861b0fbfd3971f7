#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/error.h"
#include "ops/backend.h"

namespace turnout {

/// Kinds of traffic. Between two ranks, messages with the same channel and Exchange::tag are
/// matched in the order in which they were started, and never match any others.
enum class Channel : std::uint8_t {
  control,
  tokens,
  weights,
  gradients,
  forward,
  backward,
  context,
  expert_copies,
};

/// Messages that start together and are waited for together. Every collective (all-gather,
/// reduce-scatter, all-to-all) is one of these: slices go straight to the rank that needs them,
/// which does any reduction in a fixed order.
struct Exchange {
  std::string name{};  // Names the exchange in errors and traces.
  Channel channel = Channel::control;
  Index tag = 0;
  std::vector<Message> sends{}, receives{};
  /// Room for contiguous copies of the strided messages, if a DeviceLink carries them.
  Tensor staging{};
  /// An optional copy to the host, for counts that it needs from other ranks. Once the messages
  /// have arrived, `first` is copied to `second`, which is pinned. The host then waits only for
  /// that copy, and not for the compute stream.
  std::pair<Tensor, Tensor> readback{};

  bool empty() const { return sends.empty() && receives.empty(); }

  /// Calls visit(from, to) for each message that rank `self` sends to itself.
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
