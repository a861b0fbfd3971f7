#pragma once

#include <map>
#include <memory>

#include "core/log.h"
#include "run/metrics/scalars.h"

namespace turnout {

class TrackerClient;

/// Sends a run's settings and metrics to W&B and MLflow. Only `load` can fail because of them, and
/// only it and the destructor wait for them. Any other trouble is a warning.
class Trackers {
 public:
  Trackers();
  Trackers(const Trackers&) = delete;
  Trackers& operator=(const Trackers&) = delete;
  /// Ends their runs, as failed if an exception is leaving. It waits for a limited time.
  ~Trackers();

  /// Refuses an unknown name or a missing client. It contacts no server, and can be interrupted.
  void load(const std::vector<std::string>& names, const Log& log);
  /// Each tracker's id for the run is kept in `out`, so that a resume continues that run.
  void start(const Path& out, bool is_resumed, const std::map<std::string, std::string>& settings);
  void append(const StepScalars& scalars);

 private:
  void finish(bool has_failed);
  void pass_on_messages();

  std::vector<std::unique_ptr<TrackerClient>> clients_;
  Log log_;
  double timeout_ = 30;
  int exceptions_before_ = std::uncaught_exceptions();
};

}  // namespace turnout
