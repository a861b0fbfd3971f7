#include "run/metrics/tracker_client.h"

#include <fstream>
#include <utility>

#include "core/clock.h"
#include "core/interruption.h"
#include "io/atomic.h"

namespace turnout {
namespace {

// A queued step takes under 2 KiB, so a tracker that never answers costs at most 100 MiB.
constexpr std::size_t kMostStepsInARequest = 128, kMostRequests = 400;
constexpr double kSecondsBetweenRequests = 1;

// Null if there is none, and the tracker then begins a new run.
Json stored_id(const Path& file) {
  std::string id;
  std::getline(std::ifstream(file), id);
  return id.empty() ? Json() : Json(id);
}

}  // namespace

TrackerClient::TrackerClient(std::string name, double timeout)
    : name_(std::move(name)), timeout_(timeout), helper_("report_to=" + name_) {
  helper_.ask({{"do", "load_tracker"}, {"name", name_}});
}

void TrackerClient::start(const Path& out, bool is_resumed,
                          const std::map<std::string, std::string>& settings) {
  id_file_ = out / (name_ + "_run_id");
  // An id from an attempt that left no checkpoint must not be taken for this run's.
  if (!is_resumed) std::filesystem::remove(id_file_);
  requests_.push_back({{"action", "start"},
                       {"name", std::filesystem::canonical(out).filename().string()},
                       {"run_id", stored_id(id_file_)}});
  requests_.push_back({{"action", "configure"}, {"settings", settings}});
  is_at_work_ = true;
  thread_ = std::thread([this] {
    work();
    is_at_work_ = false;
  });
}

void TrackerClient::append(const StepScalars& scalars) {
  const std::scoped_lock lock(mutex_);
  if (is_abandoned_) return;
  if (asked_at_ && now() - *asked_at_ > timeout_) warn_of_delay("it does not answer");
  if (requests_.empty() || !requests_.back().contains("steps") ||
      requests_.back()["steps"].size() == kMostStepsInARequest) {
    requests_.push_back({{"action", "log"}, {"steps", Json::array()}});
  }
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  const std::map<std::string, double> values(scalars.values.begin(), scalars.values.end());
  requests_.back()["steps"].push_back(Json::array({scalars.step, time.count(), values}));
  if (requests_.size() > kMostRequests) {
    is_abandoned_ = true;
    messages_.emplace_back(
        LogLevel::warning,
        fmt::format("{} is too far behind, so it gets no more metrics until a resume", name_));
  }
}

void TrackerClient::finish(bool has_failed) {
  const std::scoped_lock lock(mutex_);
  requests_.push_back({{"action", "finish"}, {"has_failed", has_failed}});
  is_ending_ = true;
  ending_.notify_one();
}

bool TrackerClient::end_thread() {
  if (!thread_.joinable()) return false;
  {
    const std::scoped_lock lock(mutex_);
    is_abandoned_ = is_ending_ = true;
  }
  ending_.notify_one();
  thread_.join();
  return true;
}

void TrackerClient::stop() {
  if (!end_thread() || has_finished_) return;
  messages_.emplace_back(
      LogLevel::warning,
      fmt::format("{} may lack some of this run's metrics; metrics.jsonl has them all", name_));
}

std::vector<TrackerClient::Message> TrackerClient::take_messages() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(messages_, {});
}

void TrackerClient::work() {
  const InterruptionScope scope([this] { return is_abandoned_.load(); });
  std::unique_lock lock(mutex_);
  const auto pause = [&](double seconds) {
    ending_.wait_for(lock, std::chrono::duration<double>(seconds), [this] { return is_ending_; });
  };
  while (!is_abandoned_ && !has_finished_) {
    if (requests_.empty()) {
      pause(kSecondsBetweenRequests);
      continue;
    }
    Json request = std::move(requests_.front());
    requests_.pop_front();
    asked_at_ = now();
    lock.unlock();
    const std::optional<std::string> failure = attempt(request);
    lock.lock();
    asked_at_.reset();
    if (!failure) {
      has_finished_ = request["action"] == "finish";
      continue;
    }
    if (is_abandoned_) return;
    warn_of_delay(*failure);
    if (is_ending_) return;
    requests_.push_front(std::move(request));
    pause(timeout_);
  }
}

std::optional<std::string> TrackerClient::attempt(const Json& request) {
  const Log log([this](LogLevel level, std::string_view message) {
    const std::scoped_lock lock(mutex_);
    messages_.emplace_back(level, message);
  });
  try {
    const Json id = helper_.ask({{"do", "track"}, {"request", request}}, log);
    if (id.is_string()) replace_file(id_file_, id.get<std::string>() + "\n");
    return std::nullopt;
  } catch (const std::exception& error) {
    const std::string_view cause = error.what();
    const bool was_resuming = !request.value("run_id", Json()).is_null();
    return fmt::format("{:.300}{}", cause.substr(0, cause.find('\n')),
                       was_resuming ? "; for a new run there, remove " + id_file_.string() : "");
  }
}

void TrackerClient::warn_of_delay(const std::string& cause) {
  if (std::exchange(has_warned_, true)) return;
  messages_.emplace_back(
      LogLevel::warning,
      fmt::format("{} is not taking metrics, but training does not wait for it: {}", name_, cause));
}

}  // namespace turnout
