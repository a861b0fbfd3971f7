#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

namespace turnout {

/// A thread that runs jobs in order. It is joined on destruction, once it has run them all.
class Worker {
 public:
  /// The result throws what the job threw.
  std::future<void> run(std::function<void()> job);

 private:
  void serve(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<void()>> jobs_;
  std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
};

}  // namespace turnout
