#include "comm/thread_ranks.h"

#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace turnout {
namespace {

struct Parcel {
  Tensor from{}, to{};
  bool is_delivered = false;
};

struct Wires {
  std::mutex mutex;
  // The messages that only one end has started, by sender, receiver and tag.
  std::map<std::tuple<Index, Index, int>, std::deque<std::shared_ptr<Parcel>>> unmatched;
  std::exception_ptr first_error;
  bool is_withdrawn = false;  // Once this is set, no message is copied.

  void require_intact() const {
    if (first_error) throw std::runtime_error("another rank has failed");
  }
};

class ThreadTransfer final : public Transfer {
 public:
  ThreadTransfer(Wires& wires, std::shared_ptr<Parcel> parcel)
      : wires_(wires), parcel_(std::move(parcel)) {}

  bool is_done() override {
    const std::scoped_lock lock(wires_.mutex);
    if (parcel_->is_delivered) return true;
    wires_.require_intact();
    if (wires_.is_withdrawn || !parcel_->from || !parcel_->to) return false;
    copy_on_host(parcel_->from, parcel_->to);
    return parcel_->is_delivered = true;
  }

 private:
  Wires& wires_;
  std::shared_ptr<Parcel> parcel_;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(Wires& wires, Index rank, Index ranks)
      : wires_(wires), rank_(rank), ranks_(ranks) {}

  bool ranks_are_threads() const override { return true; }
  Index rank() const override { return rank_; }
  Index ranks() const override { return ranks_; }

  void progress() override {
    const std::scoped_lock lock(wires_.mutex);
    wires_.require_intact();
  }

  std::unique_ptr<Transfer> send(Index peer, int tag, const Tensor& data) override {
    return begin({rank_, peer, tag}, &Parcel::from, data);
  }

  std::unique_ptr<Transfer> receive(Index peer, int tag, const Tensor& data) override {
    return begin({peer, rank_, tag}, &Parcel::to, data);
  }

  // This rank is about to free its messages, before its error reaches `run_on_threads`.
  void withdraw() override {
    const std::scoped_lock lock(wires_.mutex);
    wires_.is_withdrawn = true;
  }

 private:
  std::unique_ptr<Transfer> begin(std::tuple<Index, Index, int> wire, Tensor Parcel::* end,
                                  const Tensor& data) {
    const std::scoped_lock lock(wires_.mutex);
    auto& waiting = wires_.unmatched[wire];
    const bool is_matched = !waiting.empty() && !((*waiting.front()).*end);
    const auto parcel =
        is_matched ? waiting.front() : waiting.emplace_back(std::make_shared<Parcel>());
    if (is_matched) waiting.pop_front();
    (*parcel).*end = data;
    return std::make_unique<ThreadTransfer>(wires_, parcel);
  }

  Wires& wires_;
  Index rank_, ranks_;
};

}  // namespace

void run_on_threads(Index ranks, FunctionRef<void(Transport&)> work) {
  Wires wires;
  const auto run = [&](Index rank) {
    ThreadTransport transport(wires, rank, ranks);
    try {
      work(transport);
    } catch (...) {
      const std::scoped_lock lock(wires.mutex);
      if (!wires.first_error) wires.first_error = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> others;
    for (Index rank = 1; rank < ranks; ++rank) others.emplace_back(run, rank);
    run(0);
  }
  if (wires.first_error) std::rethrow_exception(wires.first_error);
}

}  // namespace turnout
