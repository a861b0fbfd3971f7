#include "comm/communicator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "core/error.h"

namespace turnout {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::array<std::string_view, 6> kChannelNames{
    "control", "tokens", "weights", "gradients", "to the next stage", "to the stage before"};

void copy_to_self(const Exchange& exchange, Index self) {
  auto send = exchange.sends.begin();
  for (const Message& receive : exchange.receives) {
    if (receive.peer != self) continue;
    send = std::ranges::find(send, exchange.sends.end(), self, &Message::peer);
    expect(send != exchange.sends.end());
    copy_on_host(send++->data, receive.data);
  }
}

}  // namespace

Pending& Pending::operator=(Pending&& other) noexcept {
  std::swap(communicator_, other.communicator_);
  std::swap(flight_, other.flight_);
  return *this;
}

Pending::~Pending() {
  if (flight_) communicator_->abandon();
}

void Pending::wait() {
  if (flight_) communicator_->wait(*flight_);
  flight_.reset();
}

Communicator::Communicator(Transport* transport, Index largest_message)
    : transport_(transport),
      rank_(transport != nullptr ? transport->rank() : 0),
      ranks_(transport != nullptr ? transport->ranks() : 1),
      largest_message_(largest_message) {
  if (transport_ == nullptr) return;
  if (transport_->is_abandoned) {
    throw std::runtime_error("an earlier error cut this rank off from the others; start again");
  }
  thread_ = std::thread(&Communicator::keep_moving, this);
}

Communicator::~Communicator() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Communicator::begin_timeline() {
  const std::scoped_lock lock(mutex_);
  timeline_ = std::make_unique<Timeline>();
}

void Communicator::abandon() {
  const std::scoped_lock lock(mutex_);
  if (transport_ != nullptr) transport_->is_abandoned = true;
}

Pending Communicator::start(const Exchange& exchange) {
  Pending pending;
  const auto is_remote = [&](const Message& message) { return message.peer != rank_; };
  const bool sends = std::ranges::any_of(exchange.sends, is_remote);
  if (sends || std::ranges::any_of(exchange.receives, is_remote)) {
    const auto channel = static_cast<int>(exchange.channel);
    const auto tag = static_cast<int>(channel + std::ssize(kChannelNames) * exchange.lane);
    pending.communicator_ = this;
    pending.flight_ =
        std::make_shared<Flight>(Flight{exchange.name, sends ? kChannelNames[channel] : "", now()});
    {
      const std::scoped_lock lock(mutex_);
      expect(!transport_->is_abandoned);
      for (const Message& message : exchange.receives) post(*pending.flight_, message, tag, false);
      for (const Message& message : exchange.sends) post(*pending.flight_, message, tag, true);
      flights_.push_back(pending.flight_);
      active_at_ = now();
      poll();
    }
    wake_.notify_one();
  }
  copy_to_self(exchange, rank_);
  return pending;
}

// The pieces follow from the shape alone, so both ends cut alike. Large matrices of a stack go one
// by one: they are often contiguous where the stack is not, and then MPI need not pack them.
void Communicator::post(Flight& flight, const Message& message, int tag, bool is_send) {
  const auto& [peer, data] = message;
  if (peer == rank_ || data.elements() == 0) return;
  constexpr Index kLargeMatrix = Index{1} << 16;
  const Index row_bytes = data.bytes() / data.size(0);
  const bool goes_singly = data.rank() == 3 && row_bytes >= kLargeMatrix;
  if (data.bytes() <= largest_message_ && !goes_singly) {
    flight.transfers.emplace_back(
        peer, is_send ? transport_->send(peer, tag, data) : transport_->receive(peer, tag, data));
    if (is_send) bytes_sent_ += data.bytes();
    return;
  }
  const Index rows = goes_singly ? 0 : largest_message_ / row_bytes;
  for (Index row = 0; row < data.size(0); row += std::max<Index>(rows, 1)) {
    post(flight,
         {peer, rows == 0 ? data[row] : data.slice(0, row, std::min(rows, data.size(0) - row))},
         tag, is_send);
  }
}

// Asking after one transfer moves them all, so only each flight's first unfinished one is asked.
void Communicator::poll() {
  if (transport_->is_abandoned) return;
  if (flights_.empty()) transport_->progress();
  std::erase_if(flights_, [&](const std::shared_ptr<Flight>& flight) {
    for (; flight->finished < flight->transfers.size(); ++flight->finished) {
      if (!flight->transfers[flight->finished].second->is_done()) return false;
      active_at_ = now();
    }
    if (timeline_ && !flight->lane.empty()) {
      timeline_->add(flight->lane, flight->name, flight->started_at);
    }
    return true;
  });
}

void Communicator::wait(Flight& flight) {
  constexpr double kEagerSeconds = 0.02;
  for (const double start = now();;) {
    {
      const std::scoped_lock lock(mutex_);
      if (failure_) std::rethrow_exception(failure_);
      expect(!transport_->is_abandoned);
      if (flight.finished < flight.transfers.size()) poll();
      if (flight.finished == flight.transfers.size()) return;
      if (now() - start > timeout_) report_stall(flight);
    }
    now() - start < kEagerSeconds ? std::this_thread::yield()
                                  : std::this_thread::sleep_for(Seconds(50e-6));
  }
}

void Communicator::report_stall(Flight& flight) {
  constexpr std::size_t kMostNamed = 8;
  std::set<Index> silent{flight.transfers[flight.finished].first};
  for (std::size_t i = flight.finished + 1; i < flight.transfers.size(); ++i) {
    const auto& [peer, transfer] = flight.transfers[i];
    if (silent.size() < kMostNamed && !transfer->is_done()) silent.insert(peer);
  }
  transport_->is_abandoned = true;
  throw std::runtime_error(
      fmt::format("'{}' timed out after {:g} s, waiting for rank{} {}; look for a rank that has "
                  "hung or lost its network, or raise comm.timeout",
                  flight.name, timeout_, silent.size() > 1 ? "s" : "", fmt::join(silent, ", ")));
}

// It sleeps between polls, because it shares a core with the work that it is meant to hide behind;
// and the longer nothing has happened, the longer it sleeps.
void Communicator::keep_moving() {
  constexpr double kShortestSleep = 100e-6, kLongestSleep = 1e-3, kLingerSeconds = 1;
  std::unique_lock lock(mutex_);
  while (!is_closing_) {
    const double quiet = now() - active_at_;
    if (transport_->is_abandoned || (flights_.empty() && quiet > kLingerSeconds)) {
      wake_.wait(lock);
      continue;
    }
    wake_.wait_for(lock, Seconds(std::clamp(quiet / 8, kShortestSleep, kLongestSleep)));
    try {
      poll();
    } catch (...) {
      failure_ = std::current_exception();
      transport_->is_abandoned = true;
    }
  }
}

}  // namespace turnout
