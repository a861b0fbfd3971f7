#include "support/thread_ranks.h"

#include <deque>
#include <map>

#include "core/error.h"
#include "core/random.h"

namespace turnout::testing {
namespace {

struct Parcel {
  Tensor from{}, to{};
  double due = 0;
  bool is_delivered = false;
};

struct Wires {
  Network network;
  std::mutex mutex{};
  // By sender, receiver and tag: those that only one end has started.
  std::map<std::tuple<Index, Index, int>, std::deque<std::shared_ptr<Parcel>>> unmatched{};
  Index parcels = 0;
  std::exception_ptr first_error{};
};

class ThreadTransfer final : public Transfer {
 public:
  ThreadTransfer(Wires& wires, std::shared_ptr<Parcel> parcel)
      : wires_(wires), parcel_(std::move(parcel)) {}

  bool is_done() override {
    const std::scoped_lock lock(wires_.mutex);
    if (parcel_->is_delivered) return true;
    if (wires_.first_error) throw std::runtime_error("another rank has failed");
    if (!parcel_->from || !parcel_->to || now() < parcel_->due) return false;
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

  Index rank() const override { return rank_; }
  Index ranks() const override { return ranks_; }
  void progress() override {}

  std::unique_ptr<Transfer> send(Index peer, int tag, const Tensor& data) override {
    return begin({rank_, peer, tag}, &Parcel::from, data);
  }

  std::unique_ptr<Transfer> receive(Index peer, int tag, const Tensor& data) override {
    return begin({peer, rank_, tag}, &Parcel::to, data);
  }

 private:
  std::unique_ptr<Transfer> begin(std::tuple<Index, Index, int> wire, Tensor Parcel::* end,
                                  const Tensor& data) {
    expect(data.bytes() <= wires_.network.largest_message);
    const std::scoped_lock lock(wires_.mutex);
    auto& waiting = wires_.unmatched[wire];
    const bool is_matched = !waiting.empty() && !((*waiting.front()).*end);
    const auto parcel =
        is_matched ? waiting.front() : waiting.emplace_back(std::make_shared<Parcel>());
    if (is_matched) waiting.pop_front();
    (*parcel).*end = data;
    parcel->due =
        now() + wires_.network.longest_delay * RandomStream(0, 0, "").uniform(wires_.parcels++);
    return std::make_unique<ThreadTransfer>(wires_, parcel);
  }

  Wires& wires_;
  Index rank_, ranks_;
};

}  // namespace

void on_thread_ranks(Index ranks, const std::function<void(Communicator&)>& work,
                     const Network& network) {
  Wires wires{network};
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (Index rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      ThreadTransport transport(wires, rank, ranks);
      Communicator comm(&transport, network.largest_message);
      comm.set_timeout(120);
      try {
        work(comm);
      } catch (...) {
        const std::scoped_lock lock(wires.mutex);
        if (!wires.first_error) wires.first_error = std::current_exception();
      }
    });
  }
  threads.clear();
  if (wires.first_error) std::rethrow_exception(wires.first_error);
}

}  // namespace turnout::testing
