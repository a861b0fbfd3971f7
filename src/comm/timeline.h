#pragma once

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/clock.h"

namespace turnout {

/// What one rank did and when. Any thread may add to it.
class Timeline {
 public:
  struct Event {
    std::string_view lane;
    std::string name;
    double start, end;
  };

  /// An event that ends now. `lane` must be a literal.
  void add(std::string_view lane, std::string name, double start) {
    const std::scoped_lock lock(mutex_);
    events_.push_back({lane, std::move(name), start, now()});
  }

  std::vector<Event> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(events_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<Event> events_;
};

}  // namespace turnout
