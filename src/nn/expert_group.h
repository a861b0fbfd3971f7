#pragma once

#include <functional>
#include <vector>
#include "schedule/layout.h"

namespace turnout {

class ExpertCopies;

/// The size of one layer's dispatch, as one rank sees it.
struct TokenLoad {
  Index sent = 0;                // Copies of its own tokens, the one that it keeps included.
  Index tokens = 0, routes = 0;  // Those that arrive for its experts.
};

/// The expert-parallel group: the ranks that share out each layer's experts.
struct ExpertGroup {
  std::vector<Index> ranks{};
  Index position = 0;  // This rank's index in `ranks`.
  Dispatcher dispatcher = Dispatcher::all_to_all;
  std::vector<TokenLoad> assumed_loads{};  // By layer, for a dry run, which has no counts.
  /// If set, every rank asks it before a dispatch, and all get one answer. On false none sends.
  std::function<bool(Index layer, const TokenLoad&)> admits{};
  ExpertCopies* copies = nullptr;  // Null unless the layout has room for some.
};

}  // namespace turnout
