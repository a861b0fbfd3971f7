// What a step does not wait for: checkpoints, the all-gather of new weights, and bookkeeping.

#include "comm/collectives.h"
#include "comm/thread_ranks.h"
#include "ops/elementwise.h"
#include "run/snapshot.h"
#include "support/ranks_test.h"

namespace turnout::testing {
namespace {

// Whether a message with this tag, which started at that time, may move yet.
using Gate = std::function<bool(int tag, double started_at)>;

bool is_on(Channel channel, int tag) { return tag == static_cast<int>(channel); }
bool is_in_background(int tag) { return tag >= 32'000; }

class GatedTransport final : public Transport {
 public:
  GatedTransport(Transport& inner, Gate gate) : inner_(inner), gate_(std::move(gate)) {}

  Index rank() const override { return inner_.rank(); }
  Index ranks() const override { return inner_.ranks(); }
  void progress() override { inner_.progress(); }
  void withdraw() override { inner_.withdraw(); }

  std::unique_ptr<Transfer> send(Index peer, int tag, const Tensor& data) override {
    if (is_on(Channel::control, tag)) ++control_sends;
    return std::make_unique<Gated>(inner_.send(peer, tag, data),
                                   std::bind_front(gate_, tag, now()));
  }

  std::unique_ptr<Transfer> receive(Index peer, int tag, const Tensor& data) override {
    return std::make_unique<Gated>(inner_.receive(peer, tag, data),
                                   std::bind_front(gate_, tag, now()));
  }

  Index control_sends = 0;

 private:
  // Threads copy a message only when an end asks whether it is done.
  struct Gated final : Transfer {
    Gated(std::unique_ptr<Transfer> its_inner, std::function<bool()> its_gate)
        : inner(std::move(its_inner)), is_open(std::move(its_gate)) {}
    bool is_done() override { return is_open() && inner->is_done(); }

    std::unique_ptr<Transfer> inner;
    std::function<bool()> is_open;
  };

  Transport& inner_;
  Gate gate_;
};

void on_gated_ranks(Index ranks, const Gate& gate,
                    const std::function<void(Communicator&, GatedTransport&)>& work) {
  run_on_threads(ranks, [&](Transport& threads) {
    GatedTransport transport(threads, gate);
    Communicator comm(&transport);
    work(comm, transport);
  });
}

class Waits : public Ranks {
 protected:
  using Files = std::map<std::string, std::string>;

  // The run is removed, so that the next one can have the same settings.
  Files take_checkpoint(Index step) const {
    Files files;
    const Path checkpoint = Checkpoints(folder / "run/checkpoints").folder_of(step);
    for (const auto& entry : std::filesystem::directory_iterator(checkpoint))
      files[entry.path().filename()] = read(entry);
    std::filesystem::remove_all(folder / "run");
    return files;
  }

  // That of a run that stops after step 2, and so writes it at once. Several ranks ask twice in a
  // step.
  Files blocking_save(Index ranks, const Settings& settings) const {
    on_thread_ranks(ranks, [&](Communicator& comm) {
      Index asked = 0;
      train(settings, {.should_stop = [&] { return ++asked > 2; }}, comm);
    });
    return take_checkpoint(2);
  }

  const std::string saving = kElaborate + std::string("steps=4 save_every=2 eval_every=0 ");
};

TEST_F(Waits, AnOrdinaryStepHasOneCollective) {
  std::vector<Index> sent;  // In a collective of two ranks, each sends once.
  on_gated_ranks(
      2, [](int, double) { return true; },
      [&](Communicator& comm, GatedTransport& transport) {
        const auto note = [&](const StepReport&) { sent.push_back(transport.control_sends); };
        train(with("run", "steps=5 eval_every=0 mesh.expert=2 time_limit=1h"),
              {.on_step = note, .should_stop = [] { return false; }}, comm);
      });
  EXPECT_EQ(sent.at(2) - sent.at(1), 1);
  EXPECT_EQ(sent.at(3) - sent.at(2), 1);
}

// The writers can send nothing until step 3 is over, and each new weight arrives late.
TEST_F(Waits, TrainingGoesOnDuringAWriteWhichHasABlockingOnesBytes) {
  for (const auto& [ranks, layout] : std::vector<std::pair<Index, std::string>>{
           {2, "precision=bf16 optimizer.state=8bit"},
           {4, "mesh.stage=2"},
           {2, "device=emulator mesh.expert=2 mtp.depth=0 batch=2"}}) {
    const Settings settings = with("run", saving + layout);
    std::atomic<Index> taken = 0;
    const Gate gate = [&](int tag, double started_at) {
      return is_in_background(tag) ? taken >= 3
                                   : !is_on(Channel::weights, tag) || now() > started_at + 2e-3;
    };
    const auto note = [&](const StepReport& report) {
      if (report.step == 3) {
        EXPECT_EQ(Checkpoints(folder / "run/checkpoints").last_step(), 0);
      }
      taken = report.step;
    };
    on_gated_ranks(ranks, gate, [&](Communicator& comm, GatedTransport&) {
      train(settings, {.on_step = note}, comm);
    });
    const Files background = take_checkpoint(2);
    EXPECT_TRUE(background == blocking_save(ranks, settings)) << layout;
  }
}

TEST_F(Waits, AnUpdateLeavesItsAllGatherToTheNextPass) {
  std::atomic<Index> updated = 2;
  on_gated_ranks(
      2, [&](int tag, double) { return !is_on(Channel::weights, tag) || updated >= 2; },
      [&](Communicator& comm, GatedTransport&) {
        const auto run = turnout::Run::open(with("run", ""), {}, comm);
        on_rank0(comm, "", [&] { updated = 0; });
        const Index before = comm.bytes_sent();
        run.engine->update({.epsilon = 1});
        EXPECT_EQ(comm.bytes_sent() - before, run.engine->update_bytes());
        ++updated;
        run.engine->await_weights();
      });
}

// Rank 0 alone learns of these, after the step's collective.
TEST_F(Waits, AStopOrAnErrorAfterAStepDiscardsTheNext) {
  const Settings settings = with("run", saving + "save_every=0");
  const Files want = blocking_save(2, settings);
  for (const bool throws : {false, true}) {
    on_thread_ranks(2, [&](Communicator& comm) {
      Index taken = 0;
      const auto note = [&](const StepReport& report) {
        taken = report.step;
        if (taken == 2 && throws) throw InputError("from the caller");
      };
      const auto run = [&] {
        return train(settings, {.on_step = note, .should_stop = [&] { return taken == 2; }}, comm);
      };
      if (throws) {
        EXPECT_TRUE(refuses(run, "from the caller"));
      } else {
        EXPECT_EQ(run().step, 2);
      }
      EXPECT_TRUE(any_over_ranks(comm, true, "still in step"));
    });
    EXPECT_EQ(metrics("run").size(), 2);
    EXPECT_TRUE(take_checkpoint(2) == want);
  }
}

TEST_F(Waits, ASnapshotTakesNoMoreThanItsRoom) {
  for (const char* device : {"device=cpu", "device=emulator"}) {
    Communicator alone;
    auto run = turnout::Run::open(with("run", device), {}, alone);
    std::vector<StoredTensor> tensors = run.checkpoint_contents().weights;
    std::vector<std::string> want;
    Index total = 0;
    for (const StoredTensor& tensor : tensors) {
      std::vector<std::byte> room;
      const Tensor values = tensor.parameter->on_host(tensor.owned, room);
      total += std::ssize(want.emplace_back(values.data<char>(), values.bytes()));
    }
    Snapshot snapshot;
    snapshot.track(tensors);
    const Index room = total / 3;
    std::vector<std::byte> memory(room + snapshot.most_bytes() - total);
    std::atomic<Index> asked_for = 0;
    std::atomic<bool> has_changed = false;
    const std::jthread writer([&] {
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        while (total - asked_for <= room && !has_changed) std::this_thread::yield();
        asked_for += tensors[i].owned.bytes();
        std::vector<std::byte> buffer;
        const Tensor got = tensors[i].read_owned({0, tensors[i].owned.elements()}, buffer);
        EXPECT_TRUE(std::string(got.data<char>(), got.bytes()) == want[i]) << tensors[i].name;
      }
    });
    snapshot.detach(memory);
    EXPECT_LE(total - asked_for, room);
    for (const StoredTensor& tensor : tensors) fill(run.engine->context(), tensor.owned, 7);
    has_changed = true;
  }
}

}  // namespace
}  // namespace turnout::testing
