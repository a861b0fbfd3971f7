#include "train/stops.h"

namespace turnout {
namespace {

// Only a std::exception has a message for the other ranks.
std::exception_ptr error_of(FunctionRef<void()> work) {
  try {
    work();
  } catch (const std::exception&) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace

bool Stops::is_asked() const {
  return is_stopping_ || (callbacks_.should_stop && callbacks_.should_stop());
}

void Stops::attempt(FunctionRef<void()> work) {
  if (!failure_ && !log_failure_) failure_ = error_of(work);
}

void Stops::log(FunctionRef<void(MetricsLog&)> write) {
  if (comm_.is_rank0()) log_failure_ = error_of([&] { write(run_.folder->metrics()); });
}

void Stops::ask_user() {
  attempt([&] { wants_to_stop_ |= is_asked(); });
}

bool Stops::any(FunctionRef<bool()> wants_to) {
  return any_over_ranks(comm_, collectively(comm_, "deciding to stop", wants_to),
                        "deciding to stop");
}

void Stops::share_failure() {
  collectively(comm_, "deciding to stop", [&] {
    if (failure_) std::rethrow_exception(failure_);
  });
}

// A write that is under way decides which checkpoint the error names.
void Stops::share_log_failure() {
  if (!any_over_ranks(comm_, log_failure_ != nullptr, "logging")) return;
  saver_.finish_quietly();
  run_.write_metrics([&](MetricsLog&) { std::rethrow_exception(log_failure_); });
}

void Stops::agree() {
  if (!any_over_ranks(comm_, has_news(), "deciding to stop")) return;
  share_log_failure();
  saver_.saving_on_failure([&] { share_failure(); });
  is_stopping_ = true;
}

}  // namespace turnout
