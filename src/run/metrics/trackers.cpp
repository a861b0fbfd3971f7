#include "run/metrics/trackers.h"

#include <algorithm>
#include <set>

#include "core/clock.h"
#include "core/error.h"
#include "core/progress.h"
#include "io/codecs.h"
#include "run/metrics/tracker_client.h"

namespace turnout {

Trackers::Trackers() = default;

Trackers::~Trackers() {
  try {
    finish(std::uncaught_exceptions() > exceptions_before_);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the user's callback threw, but the run is over.
  }
}

void Trackers::load(const std::vector<std::string>& names, const Log& log) {
  std::set<std::string> wanted(names.begin(), names.end());
  // transformers has these two values too. TensorBoard's files are always written.
  wanted.erase("none");
  wanted.erase("tensorboard");
  if (wanted.empty()) return;
  for (const std::string& name : wanted) {
    require(name == "wandb" || name == "mlflow",
            "report_to is '{:.80}'; it must be wandb, mlflow or none, and wandb,mlflow gives both",
            name);
  }
  constexpr const char* kTimeout = "TURNOUT_TRACKER_TIMEOUT";
  if (const char* text = std::getenv(kTimeout); text != nullptr && *text != 0)
    codec::duration(timeout_).read_or_refuse(kTimeout, text);
  log_ = log;
  for (const std::string& name : wanted)
    clients_.push_back(std::make_unique<TrackerClient>(name, timeout_));
}

void Trackers::start(const Path& out, bool is_resumed,
                     const std::map<std::string, std::string>& settings) {
  for (const auto& client : clients_) client->start(out, is_resumed, settings);
}

void Trackers::append(const StepScalars& scalars) {
  for (const auto& client : clients_) client->append(scalars);
  pass_on_messages();
}

void Trackers::finish(bool has_failed) {
  for (const auto& client : clients_) client->finish(has_failed);
  const double deadline = now() + timeout_;
  for (const auto& client : clients_) {
    ProgressBar bar("waiting for " + client->name(), 0);
    while (client->is_at_work() && now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      bar.advance(0);
    }
    client->stop();
  }
  pass_on_messages();
}

void Trackers::pass_on_messages() {
  for (const auto& client : clients_) {
    for (const auto& [level, message] : client->take_messages()) log_.write(level, message);
  }
}

}  // namespace turnout
