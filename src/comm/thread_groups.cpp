#include "comm/thread_groups.h"

#include <deque>
#include <map>

#include "comm/collectives.h"

namespace turnout {
namespace {

struct Offer {
  Tensor data;
  std::shared_ptr<Event> ready, copied{};
};

using Link = std::pair<Index, Index>;  // The sending rank and the receiving rank.

struct Board {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<Link, std::deque<std::shared_ptr<Offer>>> open;
  std::map<Link, Index> sends_launched, receives_launched;
  bool is_aborted = false;
};

// The ranks share an address space, so rank 0's pointer is all that they need to be told.
std::shared_ptr<Board> share_board(Communicator& comm) {
  const auto own = std::make_shared<Board>();
  const std::string address = std::to_string(reinterpret_cast<std::uintptr_t>(&own));
  const std::uintptr_t of_rank0 = std::stoull(text_of_rank0(comm, address, "connecting"));
  return collectively(comm, "connecting",
                      [&] { return *std::bit_cast<const std::shared_ptr<Board>*>(of_rank0); });
}

class ThreadGroup : public PeerGroup {
 public:
  explicit ThreadGroup(Communicator& comm)
      : board_(share_board(comm)), rank_(comm.rank()), comm_(comm) {}

  void abort() override {
    change([&] { board_->is_aborted = true; });
  }

 protected:
  void change(FunctionRef<void()> edit) const {
    const std::scoped_lock lock(board_->mutex);
    edit();
    board_->changed.notify_all();
  }

  void wait_for(Index peer, FunctionRef<bool()> holds) const {
    std::unique_lock lock(board_->mutex);
    for (const double began = now(); !holds();) {
      if (board_->is_aborted) throw std::runtime_error("another rank has failed");
      if (now() - began > comm_.timeout()) {
        throw std::runtime_error(
            fmt::format("an exchange timed out after {} s, waiting for rank {}; look for a rank "
                        "that has hung, or raise comm.timeout",
                        comm_.timeout(), peer));
      }
      board_->changed.wait_for(lock, std::chrono::milliseconds(100));
    }
  }

  std::shared_ptr<Board> board_;
  Index rank_;

 private:
  const Communicator& comm_;
};

class OneDeviceGroup final : public ThreadGroup {
 public:
  using ThreadGroup::ThreadGroup;

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                Stream& stream) override {
    const auto ready = stream.record(Timing::off);
    std::vector<std::shared_ptr<Offer>> offered, taken;
    change([&] {
      for (const auto& [peer, data] : sends) {
        offered.push_back(std::make_shared<Offer>(Offer{data, ready}));
        board_->open[{rank_, peer}].push_back(offered.back());
      }
    });
    for (const Message& receive : receives) {
      wait_for(receive.peer, [&] {
        auto& queue = board_->open[{receive.peer, rank_}];
        if (queue.empty()) return false;
        taken.push_back(queue.front());
        queue.pop_front();
        return true;
      });
      stream.wait(*taken.back()->ready);
      stream.copy(taken.back()->data, receive.data);
    }
    const auto copied = stream.record(Timing::off);
    change([&] {
      for (const auto& offer : taken) offer->copied = copied;
    });
    for (auto send = sends.begin(); const auto& offer : offered) {
      wait_for(send++->peer, [&] { return offer->copied != nullptr; });
      stream.wait(*offer->copied);
    }
  }

  void check() override {}
};

class LaunchingTogether final : public ThreadGroup {
 public:
  LaunchingTogether(Communicator& comm, std::unique_ptr<PeerGroup> group)
      : ThreadGroup(comm), group_(std::move(group)) {}

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                Stream& stream) override {
    group_->exchange(sends, receives, stream);
    auto &sent = board_->sends_launched, &received = board_->receives_launched;
    change([&] {
      for (const Message& send : sends) ++sent[{rank_, send.peer}];
      for (const Message& receive : receives) ++received[{receive.peer, rank_}];
    });
    for (const Message& send : sends) {
      const Link link{rank_, send.peer};
      wait_for(send.peer, [&] { return received[link] >= sent[link]; });
    }
    for (const Message& receive : receives) {
      const Link link{receive.peer, rank_};
      wait_for(receive.peer, [&] { return sent[link] >= received[link]; });
    }
  }

  void check() override { group_->check(); }

  void abort() override {
    group_->abort();
    ThreadGroup::abort();
  }

 private:
  std::unique_ptr<PeerGroup> group_;
};

}  // namespace

std::unique_ptr<PeerGroup> join_on_one_device(Communicator& comm) {
  return std::make_unique<OneDeviceGroup>(comm);
}

std::unique_ptr<PeerGroup> launching_together(Communicator& comm,
                                              std::unique_ptr<PeerGroup> group) {
  return std::make_unique<LaunchingTogether>(comm, std::move(group));
}

}  // namespace turnout
