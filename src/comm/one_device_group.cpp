#include "comm/one_device_group.h"

#include <deque>
#include <map>

#include "comm/collectives.h"

namespace turnout {
namespace {

struct Offer {
  Tensor data;
  std::shared_ptr<Event> ready, copied{};
};

struct Offers {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<Index, Index>, std::deque<std::shared_ptr<Offer>>> open;  // From, and to.
  bool is_aborted = false;
};

class OneDeviceGroup final : public PeerGroup {
 public:
  OneDeviceGroup(std::shared_ptr<Offers> offers, Index rank)
      : offers_(std::move(offers)), rank_(rank) {}

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                Stream& stream) override {
    const auto ready = stream.record(Timing::off);
    std::vector<std::shared_ptr<Offer>> offered, taken;
    change([&] {
      for (const auto& [peer, data] : sends) {
        offered.push_back(std::make_shared<Offer>(Offer{data, ready}));
        offers_->open[{rank_, peer}].push_back(offered.back());
      }
    });
    for (const Message& receive : receives) {
      wait_until([&] {
        auto& queue = offers_->open[{receive.peer, rank_}];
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
    for (const auto& offer : offered) {
      wait_until([&] { return offer->copied != nullptr; });
      stream.wait(*offer->copied);
    }
  }

  void check() override {}

  void abort() override {
    change([&] { offers_->is_aborted = true; });
  }

 private:
  void change(FunctionRef<void()> edit) const {
    const std::scoped_lock lock(offers_->mutex);
    edit();
    offers_->changed.notify_all();
  }

  void wait_until(FunctionRef<bool()> holds) const {
    std::unique_lock lock(offers_->mutex);
    while (!holds()) {
      if (offers_->is_aborted) throw std::runtime_error("another rank has failed");
      offers_->changed.wait(lock);
    }
  }

  std::shared_ptr<Offers> offers_;
  Index rank_;
};

}  // namespace

// The ranks share an address space, so the leader's pointer is all that they need to be told.
std::unique_ptr<PeerGroup> join_on_one_device(Communicator& comm) {
  const auto own = std::make_shared<Offers>();
  const std::string address = std::to_string(reinterpret_cast<std::uintptr_t>(&own));
  const std::uintptr_t leaders = std::stoull(from_every_rank(comm, address, "connecting")[0]);
  return made_together(comm, "connecting", [&]() -> std::unique_ptr<PeerGroup> {
    const auto& shared = *std::bit_cast<const std::shared_ptr<Offers>*>(leaders);
    return std::make_unique<OneDeviceGroup>(shared, comm.rank());
  });
}

}  // namespace turnout
