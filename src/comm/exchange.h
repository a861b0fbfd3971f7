#pragma once

#include <string>
#include <vector>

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

  bool empty() const { return sends.empty() && receives.empty(); }
};

}  // namespace turnout
