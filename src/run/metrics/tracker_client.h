#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "io/python_helper.h"
#include "run/metrics/scalars.h"

namespace turnout {

/// One tracker's Python client, in a process of its own. Callers only queue requests, which a
/// thread makes in order. One that fails is made again every `timeout` seconds, so that an outage
/// loses nothing. python/turnout/_helper/trackers.py is the other side.
class TrackerClient {
 public:
  using Message = std::pair<LogLevel, std::string>;

  /// Imports the client, or refuses.
  TrackerClient(std::string name, double timeout);
  TrackerClient(const TrackerClient&) = delete;
  TrackerClient& operator=(const TrackerClient&) = delete;
  ~TrackerClient() { end_thread(); }

  const std::string& name() const { return name_; }
  void start(const Path& out, bool is_resumed, const std::map<std::string, std::string>& settings);
  void append(const StepScalars& scalars);
  /// Queues the last request. From now on, a failure is final.
  void finish(bool has_failed);
  bool is_at_work() const { return is_at_work_; }
  /// Abandons whatever has not been sent, with a warning.
  void stop();

  /// What the user should be told. The thread cannot tell them, because callbacks belong to the
  /// caller's.
  std::vector<Message> take_messages();

 private:
  /// Returns whether it was still running.
  bool end_thread();
  void work();
  /// Returns why it failed, if it did.
  std::optional<std::string> attempt(const Json& request);
  void warn_of_delay(const std::string& cause);

  const std::string name_;
  const double timeout_;
  PythonHelper helper_;
  Path id_file_;
  std::atomic<bool> is_at_work_ = false, is_abandoned_ = false;
  std::thread thread_;

  std::mutex mutex_;  // It guards all that follows.
  std::condition_variable ending_;
  std::deque<Json> requests_;
  std::vector<Message> messages_;
  std::optional<double> asked_at_;  // When the request that is under way was made.
  bool is_ending_ = false, has_warned_ = false, has_finished_ = false;
};

}  // namespace turnout
