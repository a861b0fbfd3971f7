#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <thread>

#include "comm/exchange.h"
#include "comm/timeline.h"
#include "comm/transport.h"

namespace turnout {

class DeviceLink;

/// Seconds that a rank waits for another.
constexpr double kDefaultTimeout = 1800;

/// Starts exchanges between ranks, and makes progress on them while the caller computes. It serves
/// one calling thread; `for_background` gives one for a second.
///
/// MPI makes no progress unattended, so a thread polls the transport, sleeping between polls. A
/// message is a strided view, and is cut into pieces of at most 1 GiB. Exchanges of device tensors
/// go to the DeviceLink instead.
class Communicator {
  struct Flight;
  class SharedTransport;

 public:
  /// An exchange that has started. Its memory must outlive it. Dropping it unfinished, as an
  /// exception does, abandons the transport.
  class Pending {
   public:
    Pending() = default;
    Pending(Pending&& other) noexcept = default;
    Pending& operator=(Pending&& other) noexcept;
    ~Pending();

    /// Waits for the exchange, and throws if it times out. A second call does nothing. For device
    /// tensors, the compute stream waits and not the host.
    void wait();

   private:
    friend Communicator;
    Communicator* communicator_ = nullptr;
    std::shared_ptr<Flight> flight_;
  };

  /// With no transport there is one rank. Messages above `largest_message` go in pieces.
  explicit Communicator(Transport* transport = nullptr, Index largest_message = Index{1} << 30);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  /// The same ranks, for a thread that works beside the caller's. Its messages never match this
  /// one's, and it sleeps while it waits. Abandoning either abandons both, and `pause` holds both.
  /// It borrows this, and there may be only one at a time.
  std::unique_ptr<Communicator> for_background();
  bool is_for_background() const { return is_for_background_; }

  Index rank() const { return rank_; }
  Index ranks() const { return ranks_; }
  bool ranks_are_threads() const {
    return transport_ != nullptr && transport_->ranks_are_threads();
  }
  /// Whether this is rank 0, which writes what only one rank should.
  bool is_rank0() const { return rank_ == 0; }

  [[nodiscard]] Pending start(const Exchange& exchange);
  void run(const Exchange& exchange) { start(exchange).wait(); }

  /// Stops all traffic for good, because this rank cannot keep in step with the others.
  void abandon();
  /// `fail` abandons the transport with a cause, which all later exchanges throw. `check` throws if
  /// that has happened, or if the transport has failed. Any thread may call either.
  void fail(std::exception_ptr cause);
  void check();

  /// While the lock is held this rank makes no call to MPI, so the user's code may. The holder must
  /// not use the communicator.
  [[nodiscard]] std::unique_lock<std::mutex> pause() { return std::unique_lock(mutex_); }

  double timeout() const { return timeout_; }
  void set_timeout(double seconds) { timeout_ = seconds; }
  /// The bytes sent to other ranks so far.
  Index bytes_sent() const { return bytes_sent_; }
  /// Null unless `begin_timeline` was called.
  Timeline* timeline() const { return timeline_.get(); }
  void begin_timeline();

  /// The message of the last error that every rank is known to have thrown.
  std::string shared_error;
  /// Carries the exchanges of device tensors. A DeviceLink sets this while it exists.
  DeviceLink* device_link = nullptr;

 private:
  struct Flight {
    std::string name;
    std::string_view track;  // The timeline's track, or empty if the exchange only receives.
    double started_at;
    /// Each transfer, with its peer's rank.
    std::vector<std::pair<Index, std::unique_ptr<Transfer>>> transfers{};
    std::size_t finished = 0;
    /// The work that `Pending::wait` does last, on the caller's thread.
    std::function<void()> finish{};
  };

  void start_on_host(const Exchange& exchange, const std::shared_ptr<Flight>& flight);
  void throw_if_stopped() const;
  void post(Flight& flight, const Message& message, int tag, bool is_send);
  void poll();
  void wait(Flight& flight);
  [[noreturn]] void report_stall(Flight& flight);
  void keep_moving();

  Transport* transport_;
  std::unique_ptr<Transport> shared_transport_;  // Only in one that is for the background.
  Index rank_, ranks_, largest_message_;
  Index bytes_sent_ = 0;
  bool is_for_background_ = false;
  std::atomic<double> timeout_ = kDefaultTimeout;

  std::mutex mutex_;  // Guards the transport, and the members below.
  std::condition_variable wake_;
  std::unique_ptr<Timeline> timeline_;
  std::list<std::shared_ptr<Flight>> flights_;
  std::exception_ptr failure_;
  double active_at_ = 0;
  bool is_closing_ = false;
  std::thread thread_;
};

using Pending = Communicator::Pending;

}  // namespace turnout
