#pragma once

#include "core/host_device.h"
#include "core/integers.h"

// How an expert's routes are divided among its copies. All back ends share this source.

namespace turnout {

/// Each token has a ticket below this, and each copy of an expert serves one run of tickets.
constexpr Index kTickets = Index{1} << 16;

/// Multiples of the golden ratio, modulo 1. Any run of tokens spreads evenly over the tickets, so
/// each micro-batch is divided in the planned proportions, and not only the whole step.
TURNOUT_HOST_DEVICE Index ticket_of(Index token) {
  return static_cast<Index>((static_cast<std::uint32_t>(token) * 0x9E3779B9U) >> 16);
}

/// `pieces` is [count, 2]: a start, and a place. The starts rise from 0. A route belongs to the
/// last piece that starts at or before expert · kTickets + ticket.
TURNOUT_HOST_DEVICE Index place_of_route(const Index* pieces, Index count, Index expert,
                                         Index token) {
  if (expert < 0) return -1;
  const Index point = expert * kTickets + ticket_of(token);
  Index low = 0;
  for (Index high = count; high - low > 1;) {
    const Index middle = (low + high) / 2;
    (pieces[2 * middle] <= point ? low : high) = middle;
  }
  return pieces[2 * low + 1];
}

}  // namespace turnout
