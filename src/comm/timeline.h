#pragma once

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/clock.h"
#include "ops/backend.h"

namespace turnout {

/// What one rank did and when, as spans on named tracks. Any thread may add to it.
class Timeline {
 public:
  struct Span {
    std::string_view track;
    std::string name;
    double start, end;
  };

  using Mark = std::shared_ptr<Event>;

  /// Adds a span that ends now. `track` must be a string literal.
  void add(std::string_view track, std::string name, double start) {
    const std::scoped_lock lock(mutex_);
    entries_.push_back({{track, std::move(name), start, now()}});
  }

  /// Adds a span between two timed events.
  void add(std::string_view track, std::string name, Mark start, Mark end) {
    const std::scoped_lock lock(mutex_);
    entries_.push_back({{track, std::move(name), 0, 0}, std::move(start), std::move(end)});
  }

  /// Returns the spans and clears them, after waiting for their events.
  std::vector<Span> take() {
    std::unique_lock lock(mutex_);
    std::vector<Entry> entries = std::exchange(entries_, {});
    lock.unlock();
    std::vector<Span> spans;
    for (auto& [span, start, end] : entries) {
      if (start) span = {span.track, span.name, start->seconds(), end->seconds()};
      spans.push_back(std::move(span));
    }
    return spans;
  }

 private:
  struct Entry {
    Span span;
    Mark start{}, end{};
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace turnout
