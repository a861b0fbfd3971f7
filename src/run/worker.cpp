#include "run/worker.h"

namespace turnout {

std::future<void> Worker::run(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  wake_.notify_one();
  return jobs_.emplace_back(std::move(job)).get_future();
}

void Worker::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (wake_.wait(lock, stop, [&] { return !jobs_.empty(); })) {
    std::packaged_task<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    lock.lock();
  }
}

}  // namespace turnout
