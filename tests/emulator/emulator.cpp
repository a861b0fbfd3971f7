#include "emulator/emulator.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>

#include "core/clock.h"
#include "emulator/allocations.h"
#include "emulator/libraries.h"
#include "emulator/peers.h"
#include "emulator/threads.h"

namespace turnout::emulator {
namespace {

using namespace cuda;
using Lock = std::unique_lock<std::mutex>;

// One mutex guards all machines, because they share the fibers. Like them, it is never destroyed.
std::mutex& mutex() {
  static auto* one = new std::mutex;
  return *one;
}

thread_local int selected = 0;

void pause_unlocked(Lock& lock) {
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(100));
  lock.lock();
}

struct EmulatedEvent {
  Mark mark;
  std::shared_ptr<double> seconds;  // Absent unless it is timed.
};

struct Group {
  std::shared_ptr<Peers> peers;
  std::deque<Mark> exchanges{};
};

class Emulator final : public Driver {
 public:
  explicit Emulator(const Options& options)
      : options_(options),
        queues_(options.order, options.seed),
        memory_(options.protect != 0),
        devices_(options.gpus) {}

  Failure count_devices(int& count) override {
    count = options_.gpus;
    return nullptr;
  }

  Failure describe(int device, DeviceFacts& facts) override {
    if (device < 0 || device >= options_.gpus) return "invalid device ordinal";
    facts = {{"emulated GPU"}, {static_cast<char>(device)},      options_.architecture,
             kMultiprocessors, Index{options_.memory_mib} << 20, Index{1} << 12};
    return nullptr;
  }

  Failure select(int device, ErrorFlag& error_flag) override {
    if (options_.busy != 0) return "CUDA-capable device(s) is/are busy or unavailable";
    error_flag.word = &devices_.at(selected = device).error_flag;
    return nullptr;
  }

  Failure load_kernels() override { return nullptr; }
  const char* versions() override { return "emulator"; }

  Failure free_bytes(Index& bytes) override {
    const Lock lock(mutex());
    bytes = room();
    return nullptr;
  }

  Failure allocate(MemoryKind kind, Index bytes, void*& data) override {
    const Lock lock(mutex());
    ++statistics.allocations;
    const bool fits = kind == MemoryKind::pinned || bytes <= room();
    data = fits ? memory_.allocate(kind, selected, bytes) : nullptr;
    return nullptr;
  }

  void release(MemoryKind /*kind*/, void* data) override {
    Lock lock(mutex());
    for (const Mark& end : queues_.ends_on(selected)) run_until(end, lock);
    memory_.release(data);
  }

  Failure create_stream(bool /*has_priority*/, StreamHandle& stream) override {
    const Lock lock(mutex());
    stream = new std::shared_ptr(queues_.add(selected));
    return nullptr;
  }

  void destroy_stream(StreamHandle stream) override {
    const Lock lock(mutex());
    delete &queue_of(stream);
  }

  Failure record(StreamHandle stream, bool is_timed, EventHandle& event) override {
    const auto seconds = is_timed ? std::make_shared<double>() : nullptr;
    const auto stamp = [seconds] {
      if (seconds) *seconds = now();
      return Progress::done;
    };
    event = new EmulatedEvent{submit(stream, {stamp}), seconds};
    return nullptr;
  }

  void destroy_event(EventHandle event) override {
    const Lock lock(mutex());
    delete &event_of(event);
  }

  Failure wait(StreamHandle stream, EventHandle event) override {
    submit(stream, {.after = event_of(event).mark});
    return nullptr;
  }

  Failure query(EventHandle event, bool& is_done) override {
    const Lock lock(mutex());
    is_done = event_of(event).mark.is_reached();
    return nullptr;
  }

  Failure synchronize(EventHandle event) override {
    Lock lock(mutex());
    ++statistics.waits;
    const Mark& mark = event_of(event).mark;
    run_until(mark, lock);
    return failure_on(mark.queue ? mark.queue->device : selected);
  }

  Failure elapsed(EventHandle start, EventHandle end, double& seconds) override {
    const Lock lock(mutex());
    for (const EmulatedEvent* event : {&event_of(start), &event_of(end)}) {
      if (!event->seconds || !event->mark.is_reached()) return "the event has no time";
    }
    seconds = *event_of(end).seconds - *event_of(start).seconds;
    return nullptr;
  }

  // Even a pinned source is read only when the copy runs.
  Failure copy(void* to, const void* from, Index bytes, StreamHandle stream) override {
    if (!holds(to, bytes, stream) || !holds(from, bytes, stream)) return kNotOurs;
    return queue_call(stream, [=] { return std::memcpy(to, from, bytes), std::string(); });
  }

  Failure set_bytes(void* data, int value, Index bytes, StreamHandle stream) override {
    if (!holds(data, bytes, stream)) return kNotOurs;
    return queue_call(stream, [=] { return std::memset(data, value, bytes), std::string(); });
  }

  Failure launch(const KernelLaunch& kernel, StreamHandle stream) override {
    const KernelEntry* entry = find_kernel(kernel.name);
    if (entry == nullptr || entry->argument_bytes != kernel.argument_bytes) {
      thread_local std::string message;
      return (message = demangled(kernel.name) + " is not exported by any .cu file").c_str();
    }
    if (is_broken(demangled(kernel.name))) return start_broken(stream);
    std::vector<Words> arguments(ceil_div(kernel.argument_bytes, kPackBytes));
    std::memcpy(arguments.data(), kernel.arguments, kernel.argument_bytes);
    return queue_call(stream, [this, entry, arguments, grid = kernel.grid] {
      return run_grid(*entry, arguments.data(), grid, options_.reversed != 0);
    });
  }

  Failure run(const DenseGemm& gemm, Scratch scratch, StreamHandle stream) override {
    return call_library("cuBLASLt", gemm, scratch, stream);
  }

  Failure run(const GroupedGemm& gemm, Scratch scratch, StreamHandle stream) override {
    return call_library("CUTLASS " + std::to_string(gemm.instance), gemm, scratch, stream);
  }

  Failure run(const RadixSort& sort, Scratch scratch, StreamHandle stream) override {
    return call_library("CUB", sort, scratch, stream);
  }

  Failure new_group_id(std::array<char, 128>& id) override {
    Peers::make_id(id);
    return nullptr;
  }

  Failure join_group(const std::array<char, 128>& id, int rank, int ranks, int /*multiprocessors*/,
                     GroupHandle& group) override {
    auto peers = std::make_shared<Peers>(id, rank, ranks);
    if (peers->failure != nullptr) return peers->failure;
    const Lock lock(mutex());
    group = &groups_.emplace_back(Group{std::move(peers)});
    if (!std::exchange(is_serving_, true)) std::thread(&Emulator::serve_peers, this).detach();
    return nullptr;
  }

  Failure exchange(GroupHandle handle, const PeerTransfer* transfers, int count,
                   StreamHandle stream) override {
    Group& group = *static_cast<Group*>(handle);
    std::vector<Peers::Moving> messages;
    for (const PeerTransfer& transfer : std::span(transfers, count)) {
      if (!group.peers->is_peer(transfer.peer)) return "NCCL: a transfer has no peer";
      if (!holds(transfer.data, transfer.bytes, stream)) return kNotOurs;
      if (transfer.bytes > 0) messages.push_back({transfer});
    }
    const auto move = [this, peers = group.peers, messages, device = selected]() mutable {
      const bool has_moved =
          peers->failure == nullptr && peers->advance(messages, [&] { memory_.open(device); });
      const bool is_done = std::ranges::all_of(messages, &Peers::Moving::is_done);
      if (is_done || peers->failure != nullptr) return Progress::done;
      return has_moved ? Progress::some : Progress::none;
    };
    const Mark mark = submit(stream, {move});
    const Lock lock(mutex());
    group.exchanges.push_back(mark);
    return group.peers->failure;
  }

  Failure check_group(GroupHandle group) override {
    const Lock lock(mutex());
    return static_cast<Group*>(group)->peers->failure;
  }

  void abort_group(GroupHandle group) override {
    const Lock lock(mutex());
    static_cast<Group*>(group)->peers->failure = "NCCL: the communicator was aborted";
  }

  void leave_group(GroupHandle group) override {
    abort_group(group);
    const Lock lock(mutex());
    groups_.remove_if([&](const Group& each) { return &each == group; });
  }

  Statistics statistics;

 private:
  // There are few SMs, so that kernels whose grids follow from that number loop on small inputs.
  static constexpr int kMultiprocessors = 20;
  static constexpr Failure kNotOurs = "a transfer leaves device or pinned memory";

  struct EmulatedDevice {
    Index error_flag = 0;
    std::string failure;  // As on a GPU, the first failure is sticky.
  };

  static std::shared_ptr<Queue>& queue_of(StreamHandle stream) {
    return *static_cast<std::shared_ptr<Queue>*>(stream);
  }
  static EmulatedEvent& event_of(EventHandle event) { return *static_cast<EmulatedEvent*>(event); }

  Index room() const { return (Index{options_.memory_mib} << 20) - memory_.used_on(selected); }

  Failure failure_on(int device) const {
    const std::string& failure = devices_[device].failure;
    return failure.empty() ? nullptr : failure.c_str();
  }

  // Whether a copy may touch these bytes. The null stream comes from PyTorch's tests, which lend
  // host tensors. Unprotected machines share their memory, to run one kernel in both orders.
  bool holds(const void* data, Index bytes, StreamHandle stream) const {
    const Lock lock(mutex());
    return stream == nullptr || options_.protect == 0 || memory_.holds(data, bytes);
  }

  bool is_broken(const std::string& name) {
    const Lock lock(mutex());
    statistics.kernels.insert(name);
    return !options_.broken.empty() && name.find(options_.broken) != std::string::npos;
  }

  Failure start_broken(StreamHandle stream) {
    if (options_.refuses != 0) return "too many resources requested for launch";
    if (options_.faults == 0) return nullptr;
    return queue_call(stream, [] { return "an illegal memory access was encountered"; });
  }

  void run_until(const Mark& mark, Lock& lock) {
    for (Queues::need(mark); !mark.is_reached();) {
      queues_.advance();
      memory_.close();
      if (!mark.is_reached()) pause_unlocked(lock);
    }
  }

  Mark submit(StreamHandle stream, Work work) {
    Lock lock(mutex());
    Mark mark;
    if (stream == nullptr) {
      run_until(work.after, lock);
      if (work.run) work.run();
    } else {
      mark = Queues::push(queue_of(stream), std::move(work));
      options_.order == Order::early ? run_until(mark, lock) : queues_.run_some();
    }
    memory_.close();
    return mark;
  }

  // `call` returns what went wrong.
  Failure queue_call(StreamHandle stream, std::function<std::string()> call) {
    const int device = selected;
    if (stream != nullptr && queue_of(stream)->device != device) {
      return "the stream belongs to another device";
    }
    submit(stream, {[this, device, call = std::move(call)] {
             memory_.open(device);
             if (failure_on(device) == nullptr) devices_[device].failure = call();
             return Progress::done;
           }});
    const Lock lock(mutex());
    return failure_on(device);
  }

  template <class Call>
  Failure call_library(const std::string& name, const Call& call, Scratch scratch,
                       StreamHandle stream) {
    if (const Failure refusal = refusal_of(call)) return refusal;
    if (reinterpret_cast<std::uintptr_t>(scratch.data) % 256 != 0) return "scratch is misaligned";
    if (is_broken(name)) return start_broken(stream);
    return queue_call(stream, [call, scratch] {
      constexpr Index kSpoiled = 4096;
      std::memset(scratch.data, 0xff, std::min(scratch.bytes, kSpoiled));
      const Failure failure = execute(call);
      return std::string(failure != nullptr ? failure : "");
    });
  }

  // A real GPU works while its host is busy elsewhere, so this thread runs what other GPUs wait
  // for.
  [[noreturn]] void serve_peers() {
    for (Lock lock(mutex());; pause_unlocked(lock)) {
      for (Group& group : groups_) {
        std::erase_if(group.exchanges, [](const Mark& mark) { return mark.is_reached(); });
        if (!group.exchanges.empty() && group.peers->is_awaited()) {
          Queues::need(group.exchanges.front());
        }
      }
      queues_.advance();
      memory_.close();
      if (groups_.empty()) {
        lock.unlock();
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        lock.lock();
      }
    }
  }

  const Options options_;
  Queues queues_;
  Allocations memory_;
  std::vector<EmulatedDevice> devices_;
  std::list<Group> groups_;
  bool is_serving_ = false;
};

bool parse(const std::string& text, Options& options) {
  const std::map<std::string, int*> numbers{{"seed", &options.seed},
                                            {"reversed", &options.reversed},
                                            {"protect", &options.protect},
                                            {"busy", &options.busy},
                                            {"refuses", &options.refuses},
                                            {"faults", &options.faults},
                                            {"gpus", &options.gpus},
                                            {"architecture", &options.architecture},
                                            {"memory_mib", &options.memory_mib}};
  const std::map<std::string, Order> orders{
      {"late", Order::late}, {"early", Order::early}, {"shuffled", Order::shuffled}};
  std::istringstream entries(text);
  for (std::string name, value; std::getline(entries, name, '=');) {
    std::getline(entries, value, ',');
    if (name == "broken") {
      options.broken = value;
      std::ranges::replace(options.broken, ';', ',');
    } else if (name == "order" && orders.contains(value)) {
      options.order = orders.at(value);
    } else if (!numbers.contains(name) || !(std::istringstream(value) >> *numbers.at(name))) {
      return false;
    }
  }
  return true;
}

// The machine that TURNOUT_EMULATOR names, or null if its options are bad.
Emulator* named_machine() {
  static auto* machines = new std::map<std::string, Emulator>;
  const char* variable = std::getenv("TURNOUT_EMULATOR");
  const std::string text = variable != nullptr ? variable : "";
  Options options;
  if (!parse(text, options)) return nullptr;
  const Lock lock(mutex());
  return &machines->try_emplace(text, options).first->second;
}

}  // namespace

Statistics take_statistics() {
  Emulator& machine = *named_machine();
  const Lock lock(mutex());
  return std::exchange(machine.statistics, {});
}

}  // namespace turnout::emulator

extern "C" turnout::cuda::Failure turnout_open_driver(int version, turnout::cuda::Driver** driver) {
  if (version != turnout::cuda::kDriverVersion) return "the emulator is stale; run 'make dev'";
  *driver = turnout::emulator::named_machine();
  return *driver != nullptr ? nullptr : "TURNOUT_EMULATOR has an option that is not known";
}
