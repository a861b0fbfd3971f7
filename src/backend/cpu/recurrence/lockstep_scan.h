#pragma once

#include "backend/cpu/groups.h"
#include "ops/scan_call.h"

// The chunked scan for more threads than heads. All heads go through the chunks together, a window
// of a few chunks at a time, wherever documents begin and end. In a window, each head of each chunk
// has its own scratch, and there are two kinds of task:
//   a step that needs no other chunk has one for each chunk and head
//   a step that carries the state, or its gradient, has one for each head and slice of the value
//     columns, which takes the window's chunks in order
// No product is repeated and no sum is cut, so the bits are those of ChunkedScan.

namespace turnout::cpu {

void scan_in_lockstep(Context& context, const ScanCall& call, const Groups& documents);

}  // namespace turnout::cpu
