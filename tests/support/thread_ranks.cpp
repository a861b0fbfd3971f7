#include "support/thread_ranks.h"

#include "comm/thread_ranks.h"
#include "core/error.h"
#include "core/random.h"

namespace turnout::testing {
namespace {

// Either end's asking moves a message, so each asks only when its own delay is over.
class DelayedTransfer final : public Transfer {
 public:
  DelayedTransfer(std::unique_ptr<Transfer> inner, double due)
      : inner_(std::move(inner)), due_(due) {}

  bool is_done() override { return now() >= due_ && inner_->is_done(); }

 private:
  std::unique_ptr<Transfer> inner_;
  double due_;
};

class DelayedTransport final : public Transport {
 public:
  DelayedTransport(Transport& inner, const Network& network) : inner_(inner), network_(network) {}

  Index rank() const override { return inner_.rank(); }
  Index ranks() const override { return inner_.ranks(); }
  void progress() override {
    if (network_.on_progress) network_.on_progress(rank());
    inner_.progress();
  }
  void withdraw() override { inner_.withdraw(); }

  std::unique_ptr<Transfer> send(Index peer, int tag, const Tensor& data) override {
    return delayed(data, inner_.send(peer, tag, data));
  }

  std::unique_ptr<Transfer> receive(Index peer, int tag, const Tensor& data) override {
    return delayed(data, inner_.receive(peer, tag, data));
  }

 private:
  std::unique_ptr<Transfer> delayed(const Tensor& data, std::unique_ptr<Transfer> transfer) {
    expect(data.bytes() <= network_.largest_message);
    const double delay = network_.longest_delay * CounterRng(0, rank(), "").uniform(transfers_++);
    return std::make_unique<DelayedTransfer>(std::move(transfer), now() + delay);
  }

  Transport& inner_;
  Network network_;
  Index transfers_ = 0;
};

}  // namespace

void on_thread_ranks(Index ranks, const std::function<void(Communicator&)>& work,
                     const Network& network) {
  run_on_threads(ranks, [&](Transport& threads) {
    DelayedTransport transport(threads, network);
    Communicator comm(&transport, network.largest_message);
    comm.set_timeout(120);
    work(comm);
  });
}

}  // namespace turnout::testing
