#include "comm/communicator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "comm/device_link.h"
#include "core/error.h"

namespace turnout {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::array<std::string_view, 8> kChannelNames{
    "control", "tokens",       "weights", "gradients", "to the next stage", "to the stage before",
    "context", "expert copies"};

}  // namespace

// Another communicator's transport, behind that one's lock, and with tags of its own.
class Communicator::SharedTransport final : public Transport {
 public:
  explicit SharedTransport(Communicator& owner) : owner_(owner) {}

  Index rank() const override { return owner_.rank(); }
  Index ranks() const override { return owner_.ranks(); }
  bool ranks_are_threads() const override { return owner_.ranks_are_threads(); }
  void progress() override { owner_.check(); }
  void withdraw() override { owner_.abandon(); }

  std::unique_ptr<Transfer> send(Index peer, int tag, const Tensor& data) override {
    const auto held = lock(owner_);
    return std::make_unique<Locked>(owner_, owner_.transport_->send(peer, kFirstTag + tag, data));
  }

  std::unique_ptr<Transfer> receive(Index peer, int tag, const Tensor& data) override {
    const auto held = lock(owner_);
    return std::make_unique<Locked>(owner_,
                                    owner_.transport_->receive(peer, kFirstTag + tag, data));
  }

 private:
  // MPI promises tags up to 32767.
  static constexpr int kFirstTag = 32'000;

  class Locked final : public Transfer {
   public:
    Locked(Communicator& owner, std::unique_ptr<Transfer> inner)
        : owner_(owner), inner_(std::move(inner)) {}

    bool is_done() override {
      const auto held = lock(owner_);
      return inner_->is_done();
    }

   private:
    Communicator& owner_;
    std::unique_ptr<Transfer> inner_;
  };

  static std::unique_lock<std::mutex> lock(Communicator& owner) {
    std::unique_lock held(owner.mutex_);
    owner.throw_if_stopped();
    return held;
  }

  Communicator& owner_;
};

Pending& Pending::operator=(Pending&& other) noexcept {
  std::swap(communicator_, other.communicator_);
  std::swap(flight_, other.flight_);
  return *this;
}

Pending::~Pending() {
  if (flight_) communicator_->abandon();
}

void Pending::wait() {
  if (!flight_) return;
  communicator_->wait(*flight_);
  if (flight_->finish) {
    flight_->finish();
    const std::scoped_lock lock(communicator_->mutex_);
    communicator_->throw_if_stopped();
  }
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

// It has no progress thread, because its caller waits for each exchange at once.
std::unique_ptr<Communicator> Communicator::for_background() {
  auto other = std::make_unique<Communicator>(nullptr, largest_message_);
  other->is_for_background_ = true;
  if (transport_ == nullptr) return other;
  other->shared_transport_ = std::make_unique<SharedTransport>(*this);
  other->transport_ = other->shared_transport_.get();
  other->rank_ = rank_;
  other->ranks_ = ranks_;
  other->set_timeout(timeout());
  return other;
}

void Communicator::begin_timeline() {
  const std::scoped_lock lock(mutex_);
  timeline_ = std::make_unique<Timeline>();
}

void Communicator::abandon() {
  const std::scoped_lock lock(mutex_);
  if (transport_ == nullptr) return;
  transport_->withdraw();
  transport_->is_abandoned = true;
}

void Communicator::fail(std::exception_ptr cause) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = std::move(cause);
  transport_->is_abandoned = true;
}

void Communicator::check() {
  const std::scoped_lock lock(mutex_);
  throw_if_stopped();
  transport_->progress();
}

void Communicator::throw_if_stopped() const {
  if (failure_) std::rethrow_exception(failure_);
  if (transport_->is_abandoned) throw std::runtime_error("this rank is cut off from the others");
}

Pending Communicator::start(const Exchange& exchange) {
  Pending pending;
  if (exchange.empty()) return pending;
  const Message& any = exchange.sends.empty() ? exchange.receives[0] : exchange.sends[0];
  const bool is_on_device = any.data.device() != Device::cpu;
  const auto is_remote = [&](const Message& message) { return message.peer != rank_; };
  const bool sends = std::ranges::any_of(exchange.sends, is_remote);
  if (is_on_device || sends || std::ranges::any_of(exchange.receives, is_remote)) {
    const std::string_view track = sends ? kChannelNames[static_cast<int>(exchange.channel)] : "";
    pending.communicator_ = this;
    pending.flight_ = std::make_shared<Flight>(Flight{exchange.name, track, now()});
  }
  for (const Message& send : exchange.sends) bytes_sent_ += is_remote(send) ? send.data.bytes() : 0;
  if (is_on_device) {
    expect(device_link != nullptr);
    pending.flight_->finish = device_link->start(exchange, pending.flight_->track);
    return pending;
  }
  if (pending.flight_) start_on_host(exchange, pending.flight_);
  exchange.for_each_to_self(rank_, copy_on_host);
  if (exchange.readback.first) {
    pending.flight_->finish = [copy = exchange.readback] { copy_on_host(copy.first, copy.second); };
  }
  return pending;
}

void Communicator::start_on_host(const Exchange& exchange, const std::shared_ptr<Flight>& flight) {
  const auto tag = static_cast<int>(static_cast<int>(exchange.channel) +
                                    std::ssize(kChannelNames) * exchange.tag);
  {
    const std::scoped_lock lock(mutex_);
    throw_if_stopped();
    for (const Message& message : exchange.receives) post(*flight, message, tag, false);
    for (const Message& message : exchange.sends) post(*flight, message, tag, true);
    flights_.push_back(flight);
    active_at_ = now();
    poll();
  }
  wake_.notify_one();
}

// The pieces follow from the shape alone, so both ends cut alike. Large matrices of a stack go one
// by one: they are often contiguous where the stack is not, and then MPI need not pack them.
void Communicator::post(Flight& flight, const Message& message, int tag, bool is_send) {
  const auto& [peer, data] = message;
  if (peer == rank_ || data.elements() == 0) return;
  constexpr Index kLargeMatrix = Index{1} << 16;
  const Index row_bytes = data.bytes() / data.size(0);
  const bool goes_singly = data.ndim() == 3 && row_bytes >= kLargeMatrix;
  if (data.bytes() <= largest_message_ && !goes_singly) {
    flight.transfers.emplace_back(
        peer, is_send ? transport_->send(peer, tag, data) : transport_->receive(peer, tag, data));
    return;
  }
  const Index rows = goes_singly ? 0 : largest_message_ / row_bytes;
  for (Index row = 0; row < data.size(0); row += std::max<Index>(rows, 1)) {
    post(flight,
         {peer, rows == 0 ? data[row] : data.slice(0, row, std::min(rows, data.size(0) - row))},
         tag, is_send);
  }
}

// Testing one transfer makes progress on all, so only each exchange's first unfinished one is
// tested.
void Communicator::poll() {
  if (transport_->is_abandoned) return;
  if (flights_.empty()) transport_->progress();
  std::erase_if(flights_, [&](const std::shared_ptr<Flight>& flight) {
    for (; flight->finished < flight->transfers.size(); ++flight->finished) {
      if (!flight->transfers[flight->finished].second->is_done()) return false;
      active_at_ = now();
    }
    if (timeline_ && !flight->track.empty()) {
      timeline_->add(flight->track, flight->name, flight->started_at);
    }
    return true;
  });
}

void Communicator::wait(Flight& flight) {
  constexpr double kEagerSeconds = 0.02, kShortestSleep = 50e-6, kLongestSleep = 1e-3;
  for (const double start = now();;) {
    {
      const std::scoped_lock lock(mutex_);
      throw_if_stopped();
      if (flight.finished < flight.transfers.size()) poll();
      if (flight.finished == flight.transfers.size()) return;
      if (now() - start > timeout_) report_stall(flight);
    }
    const double waited = now() - start;
    if (is_for_background_) {
      std::this_thread::sleep_for(Seconds(std::clamp(waited / 8, kShortestSleep, kLongestSleep)));
    } else {
      waited < kEagerSeconds ? std::this_thread::yield()
                             : std::this_thread::sleep_for(Seconds(kShortestSleep));
    }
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
      fmt::format("'{}' timed out after {} s, waiting for rank{} {}; look for a rank that has "
                  "hung or lost its network, or raise comm.timeout",
                  flight.name, timeout(), silent.size() > 1 ? "s" : "", fmt::join(silent, ", ")));
}

// The progress thread. It sleeps between polls, because it shares a core with the computation that
// it overlaps with; and the longer nothing has happened, the longer it sleeps.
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
