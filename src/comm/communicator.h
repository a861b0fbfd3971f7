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

/// Starts exchanges, and keeps them moving on a thread of its own while the caller computes.
/// It serves one calling thread.
class Communicator {
  struct Flight;

 public:
  /// An exchange that has started. Its memory must outlive it. Dropping it unfinished, as an
  /// exception does, abandons the transport.
  class Pending {
   public:
    Pending() = default;
    Pending(Pending&& other) noexcept = default;
    Pending& operator=(Pending&& other) noexcept;
    ~Pending();

    /// Does nothing the second time. Throws if the exchange stalls. For device tensors, it is the
    /// kernels' stream that waits.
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

  Index rank() const { return rank_; }
  Index ranks() const { return ranks_; }
  bool ranks_are_threads() const {
    return transport_ != nullptr && transport_->ranks_are_threads();
  }
  /// The rank that writes what only one should.
  bool leads() const { return rank_ == 0; }

  [[nodiscard]] Pending start(const Exchange& exchange);
  void run(const Exchange& exchange) { start(exchange).wait(); }

  /// Stops all traffic for good, because this rank cannot keep in step with the others.
  void abandon();
  /// Any thread may call these two. The first abandons the transport for a cause, which all later
  /// exchanges throw; the second throws if that or the transport has failed.
  void fail(std::exception_ptr cause);
  void check();

  /// While the lock is held this rank makes no call to MPI, so the user's code may. The holder must
  /// not use the communicator.
  [[nodiscard]] std::unique_lock<std::mutex> pause() { return std::unique_lock(mutex_); }

  double timeout() const { return timeout_; }
  void set_timeout(double seconds) { timeout_ = seconds; }
  /// To other ranks, so far.
  Index bytes_sent() const { return bytes_sent_; }
  /// Null unless `begin_timeline` was called.
  Timeline* timeline() const { return timeline_.get(); }
  void begin_timeline();

  /// The message of the last error that every rank is known to have thrown.
  std::string shared_error;
  /// What carries exchanges of device tensors. It sets this itself.
  DeviceLink* device_link = nullptr;

 private:
  struct Flight {
    std::string name;
    std::string_view lane;  // In the timeline; empty if it only receives.
    double started_at;
    std::vector<std::pair<Index, std::unique_ptr<Transfer>>> transfers{};  // With their peers.
    std::size_t finished = 0;
    std::function<void()> finish{};  // What is left for the caller's wait.
  };

  void start_on_host(const Exchange& exchange, const std::shared_ptr<Flight>& flight);
  void throw_if_stopped() const;
  void post(Flight& flight, const Message& message, int tag, bool is_send);
  void poll();
  void wait(Flight& flight);
  [[noreturn]] void report_stall(Flight& flight);
  void keep_moving();

  Transport* transport_;
  Index rank_, ranks_, largest_message_;
  Index bytes_sent_ = 0;
  std::atomic<double> timeout_ = kDefaultTimeout;

  std::mutex mutex_;  // For the transport, and all below.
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
