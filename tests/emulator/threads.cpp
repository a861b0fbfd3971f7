#include "emulator/threads.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <span>

#include "emulator/fiber.h"
#include "emulator/fragments.h"

namespace turnout::emulator {
namespace {

using cuda::simt::kWarp;

// Why a thread has stopped. Those from `sync_warp` on are operations of a whole warp.
enum class Stop : std::uint8_t {
  none,
  exited,
  failed,
  barrier,
  sync_warp,
  shuffle,
  ballot,
  mma,
  load_matrices,
  load_transposed
};

struct AsyncCopy {
  void* to;
  const void* from;  // Null for zeros.
  int group;
};

struct Operands {
  const void* input = nullptr;
  void* output = nullptr;
  int number = 0;  // A barrier's line, a shuffle's source or a vote.
  int bytes = 0;
};

void run_thread();

struct Thread {
  Fiber fiber{run_thread};
  int number = 0;
  Stop stop = Stop::none;
  Operands operands{};
  std::vector<AsyncCopy> copies{};
  int committed = 0;
};

struct Running {
  const cuda::KernelEntry* kernel = nullptr;
  const void* arguments = nullptr;
  cuda::Grid grid{}, block{};
  Thread* thread = nullptr;
  const char* failure = nullptr;
} running;

alignas(128) char shared_memory[cuda::kMostSharedBytes];

std::map<std::string_view, cuda::KernelEntry>& registry() {
  static std::map<std::string_view, cuda::KernelEntry> kernels;
  return kernels;
}

void stop_for(Stop stop, const Operands& operands = {}) {
  Thread& thread = *running.thread;
  thread.stop = stop;
  thread.operands = operands;
  thread.fiber.yield();
}

void fail(const char* cause) {
  running.failure = cause;
  stop_for(Stop::failed);
}

void run_thread() {
  running.kernel->function(running.arguments, shared_memory);
  stop_for(Stop::exited);
}

void require_shared(const void* address) {
  const auto offset = static_cast<const char*>(address) - shared_memory;
  if (offset < 0 || offset + 16 > running.kernel->shared_bytes) {
    fail("an address is outside the block's shared memory");
  }
  cuda::simt::require_aligned(address, 16);
}

using Warp = std::span<Thread* const, kWarp>;

float half_of(const void* registers, int value) {
  std::uint16_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(registers) + 2 * value, 2);
  return Bf16{bits}.widen();
}

// A lane's input is a's four registers, then b's two.
void multiply(Warp warp) {
  float a[16][16], b[16][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 12; ++value) {
      const float element = half_of(warp[lane]->operands.input, value);
      const auto [row, column] = value < 8 ? place_in_a(lane, value) : place_in_b(lane, value - 8);
      (value < 8 ? a[row][column] : b[row][column]) = element;
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const auto [row, column] = place_in_c(lane, value);
      float sum = 0;
      for (int k = 0; k < 16; ++k) sum += a[row][k] * b[k][column];
      static_cast<float*>(warp[lane]->operands.output)[value] += sum;
    }
  }
}

void load_matrices(Warp warp, bool is_transposed) {
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const auto [row, column] = place_in_loaded(lane, value, is_transposed);
      std::memcpy(static_cast<char*>(warp[lane]->operands.output) + 2 * value,
                  static_cast<const char*>(warp[row]->operands.input) + 2 * column, 2);
    }
  }
}

void perform(Stop operation, Warp warp) {
  if (operation == Stop::mma) return multiply(warp);
  if (operation >= Stop::load_matrices) {
    return load_matrices(warp, operation == Stop::load_transposed);
  }
  std::uint32_t votes = 0;
  for (int lane = 0; lane < kWarp && operation == Stop::ballot; ++lane) {
    votes |= static_cast<std::uint32_t>(warp[lane]->operands.number) << lane;
  }
  for (const Thread* thread : warp) {
    const auto& [input, output, source, bytes] = thread->operands;
    if (operation == Stop::ballot) *static_cast<std::uint32_t*>(output) = votes;
    if (operation == Stop::shuffle) {
      std::memcpy(output, warp[source & (kWarp - 1)]->operands.input, bytes);
    }
  }
}

// Runs a warp until every lane is at a barrier or has exited.
const char* run_warp(Warp warp, bool reversed) {
  for (;;) {
    for (int i = 0; i < kWarp; ++i) {
      running.thread = warp[reversed ? kWarp - 1 - i : i];
      running.thread->fiber.resume();
      if (running.thread->stop == Stop::failed) return running.failure;
    }
    const Stop stop = warp[0]->stop;
    if (std::ranges::all_of(warp, [](const Thread* each) { return each->stop < Stop::sync_warp; }))
      return nullptr;
    if (std::ranges::any_of(warp, [&](const Thread* each) { return each->stop != stop; }))
      return "only some lanes of a warp reach a warp operation";
    perform(stop, warp);
  }
}

const char* run_block(std::span<Thread* const> threads, bool reversed) {
  std::memset(shared_memory, 0xff, running.kernel->shared_bytes);
  for (Thread* thread : threads) {
    thread->fiber.restart();
    thread->copies.clear();
    thread->committed = 0;
  }
  const std::size_t warps = threads.size() / kWarp;
  for (;;) {
    for (std::size_t i = 0; i < warps; ++i) {
      const Warp warp = threads.subspan((reversed ? warps - 1 - i : i) * kWarp).first<kWarp>();
      if (const char* failure = run_warp(warp, reversed)) return failure;
    }
    const Thread& first = *threads[0];
    const auto is_elsewhere = [&](const Thread* each) {
      return each->stop != first.stop || each->operands.number != first.operands.number;
    };
    if (std::ranges::any_of(threads, is_elsewhere)) {
      return "only some threads of a block reach a barrier";
    }
    if (first.stop == Stop::exited) return nullptr;
  }
}

std::span<Thread* const> take_threads(int count) {
  static std::deque<Thread> pool;
  static std::vector<Thread*> threads;
  while (std::ssize(threads) < count) {
    pool.emplace_back().number = static_cast<int>(threads.size());
    threads.push_back(&pool.back());
  }
  return std::span(threads).first(count);
}

}  // namespace

const cuda::KernelEntry* find_kernel(std::string_view name) {
  const auto found = registry().find(name);
  return found == registry().end() ? nullptr : &found->second;
}

std::string demangled(const char* name) {
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

std::string run_grid(const cuda::KernelEntry& kernel, const void* arguments, cuda::Grid grid,
                     bool reversed) {
  running = {&kernel, arguments, grid};
  const auto threads = take_threads(kernel.threads);
  const Index blocks = grid.x * grid.y * grid.z;
  for (Index i = 0; i < blocks; ++i) {
    const Index block = reversed ? blocks - 1 - i : i;
    running.block = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    if (const char* failure = run_block(threads, reversed)) {
      return demangled(kernel.name) + ", block " + std::to_string(block) + ": " + failure;
    }
  }
  return {};
}

}  // namespace turnout::emulator

namespace turnout::cuda {

void register_kernel(const KernelEntry& entry) { emulator::registry().emplace(entry.name, entry); }

namespace simt {

using emulator::running;
using emulator::Stop;
using emulator::stop_for;

int thread() { return running.thread->number; }
int block_x() { return static_cast<int>(running.block.x); }
int block_y() { return static_cast<int>(running.block.y); }
int block_z() { return static_cast<int>(running.block.z); }
int blocks_x() { return static_cast<int>(running.grid.x); }
void sync_block(int line) { stop_for(Stop::barrier, {.number = line}); }
void sync_warp() { stop_for(Stop::sync_warp); }

std::uint32_t ballot(bool holds) {
  std::uint32_t votes = 0;
  stop_for(Stop::ballot, {.output = &votes, .number = holds ? 1 : 0});
  return votes;
}

void shuffle_bytes(const void* value, void* out, int bytes, int source_lane) {
  stop_for(Stop::shuffle, {value, out, source_lane, bytes});
}

void require_aligned(const void* address, int bytes) {
  if ((reinterpret_cast<std::uintptr_t>(address) & (bytes - 1)) != 0) {
    emulator::fail("an access is misaligned");
  }
}

void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  const std::uint32_t registers[] = {a[0], a[1], a[2], a[3], b0, b1};
  stop_for(Stop::mma, {registers, c});
}

void load_matrices(std::uint32_t (&out)[4], const void* row) {
  emulator::require_shared(row);
  stop_for(Stop::load_matrices, {row, out});
}

void load_matrices_transposed(std::uint32_t (&out)[4], const void* row) {
  emulator::require_shared(row);
  stop_for(Stop::load_transposed, {row, out});
}

// The bytes may land at any time up to the wait. So the target is NaN from now on, which shows a
// buffer that is refilled while others still read it, and is filled only then.
void copy_async(void* shared, const void* global, bool is_present) {
  emulator::require_shared(shared);
  require_aligned(global, 16);
  std::memset(shared, 0xff, 16);
  running.thread->copies.push_back(
      {shared, is_present ? global : nullptr, running.thread->committed});
}

void commit_copies() { ++running.thread->committed; }

void wait_for_copies(int pending) {
  std::erase_if(running.thread->copies, [&](const emulator::AsyncCopy& copy) {
    if (copy.group >= running.thread->committed - pending) return false;
    copy.from != nullptr ? std::memcpy(copy.to, copy.from, 16) : std::memset(copy.to, 0, 16);
    return true;
  });
}

}  // namespace simt
}  // namespace turnout::cuda
