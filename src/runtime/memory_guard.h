#pragma once

#include <algorithm>
#include <functional>

#include "nn/moe/token_dispatcher.h"

namespace turnout {

/// For a run whose worst routing would not fit: decides, before tokens are sent, whether this
/// rank has room for them.
class MemoryGuard {
 public:
  /// Returns the rank's peak bytes if each layer brings it these loads.
  using Measure = std::function<Index(const std::vector<TokenLoad>&)>;

  MemoryGuard(std::vector<TokenLoad> fitting_loads, Index limit, Measure measure)
      : largest_(std::move(fitting_loads)), limit_(limit), measure_(std::move(measure)) {}

  /// Memory once touched stays resident, so each layer counts at the most that it has brought.
  /// Once it has refused a load, it refuses all.
  bool admits(Index layer, const TokenLoad& load) {
    TokenLoad& most = largest_[layer];
    if (needed_ == 0 &&
        (load.sent > most.sent || load.tokens > most.tokens || load.routes > most.routes)) {
      most = {std::max(most.sent, load.sent), std::max(most.tokens, load.tokens),
              std::max(most.routes, load.routes)};
      if (const Index bytes = measure_(largest_); bytes > limit_) needed_ = bytes;
    }
    return needed_ == 0;
  }

  /// What the load that was refused needs; 0 if none was.
  Index needed() const { return needed_; }

 private:
  std::vector<TokenLoad> largest_;
  Index limit_, needed_ = 0;
  Measure measure_;
};

}  // namespace turnout
