#include "comm/mpi_transport.h"

#include <sysexits.h>

#include <cmath>
#include <csignal>
#include <cstdlib>

#include "comm/communicator.h"
#include "comm/mpi/calls.h"
#include "core/error.h"
#include "core/system.h"

namespace turnout {
namespace {

// Restores the SIGHUP handler, which UCX, a library that many MPIs load, replaces.
class KeptHangUp {
 public:
  KeptHangUp() { sigaction(SIGHUP, nullptr, &action_); }
  KeptHangUp(const KeptHangUp&) = delete;
  KeptHangUp& operator=(const KeptHangUp&) = delete;
  ~KeptHangUp() { sigaction(SIGHUP, &action_, nullptr); }

 private:
  struct sigaction action_{};
};

std::filesystem::path find_mpi_module() {
  const char* named = std::getenv("TURNOUT_MPI_MODULE");
  if (named == nullptr || *named == 0) return find_own_module("libturnout_mpi.so");
  std::error_code absent;
  require(std::filesystem::is_regular_file(named, absent),
          "TURNOUT_MPI_MODULE is '{}', which is no file; name a libturnout_mpi.so, or unset it",
          named);
  return std::filesystem::absolute(named);
}

const MpiCalls* load_mpi() {
  static const auto* const calls = []() -> const MpiCalls* {
    const KeptHangUp kept;
    const auto module = find_mpi_module();
    if (module.empty()) return nullptr;
    return static_cast<const MpiCalls*>(load_symbol(module, kMpiCallsSymbol));
  }();
  return calls;
}

void check_mpi(int code) {
  if (code == 0) return;
  require(code != MpiCalls::kNoThreads,
          "MPI was started without MPI_THREAD_SERIALIZED, which turnout's progress thread needs; "
          "ask for it in MPI_Init_thread, or use an MPI that was built with threads");
  MpiCalls::Text text;
  load_mpi()->describe_error(code, text);
  throw std::runtime_error(
      fmt::format("MPI failed ({}); another rank may have died or lost its network", text.data()));
}

WireView wire_view(const Tensor& data) {
  if (data.is_contiguous()) return {data.data(), 1, 1, static_cast<int>(data.bytes()), 0, 0};
  const Index element = size_of(data.dtype());
  const int rows = data.ndim() - 2;
  return {data.data(),
          rows > 0 ? static_cast<int>(data.size(0)) : 1,
          static_cast<int>(data.size(rows)),
          static_cast<int>(data.size(rows + 1) * element),
          data.stride(0) * element,
          data.stride(rows) * element};
}

class MpiTransfer final : public Transfer {
 public:
  MpiTransfer(bool is_send, Index peer, int tag, const Tensor& data) {
    check_mpi(load_mpi()->begin(is_send, wire_view(data), static_cast<int>(peer), tag, request_));
  }

  bool is_done() override {
    check_mpi(load_mpi()->test(request_));
    return request_ == nullptr;
  }

 private:
  void* request_ = nullptr;
};

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    const KeptHangUp kept;
    check_mpi(load_mpi()->open(rank_, ranks_));
  }

  Index rank() const override { return rank_; }
  Index ranks() const override { return ranks_; }
  void progress() override { check_mpi(load_mpi()->progress()); }

  std::unique_ptr<Transfer> send(Index peer, int tag, const Tensor& data) override {
    return std::make_unique<MpiTransfer>(true, peer, tag, data);
  }

  std::unique_ptr<Transfer> receive(Index peer, int tag, const Tensor& data) override {
    return std::make_unique<MpiTransfer>(false, peer, tag, data);
  }

 private:
  int rank_ = 0, ranks_ = 0;
};

MpiTransport* opened = nullptr;  // Never destroyed, so that it is still there at exit.

// Closing waits for all ranks. One that is leaving with an error of its own must not wait for ever.
// A run that saves and stops is no error, and rank 0 may still be finishing with its trackers.
void close_mpi(int status, void* /*unused*/) {
  constexpr double kSecondsAfterFailure = 5;
  abort_if_abandoned(status != 0 ? status : EXIT_FAILURE);
  const double seconds = status == EX_TEMPFAIL ? kDefaultTimeout : kSecondsAfterFailure;
  if (!load_mpi()->close(status == 0 ? INFINITY : seconds)) load_mpi()->abort(status);
}

}  // namespace

std::string mpi_library() {
  MpiCalls::Text text{};
  if (const MpiCalls* calls = load_mpi()) calls->describe_library(text);
  return text.data();
}

Transport* open_mpi() {
  if (opened == nullptr && load_mpi() != nullptr) {
    opened = new MpiTransport;
    call_at_exit(close_mpi);
  }
  return opened;
}

void abort_if_abandoned(int status) {
  if (opened != nullptr && opened->is_abandoned) load_mpi()->abort(status);
}

}  // namespace turnout
