#include <mpi.h>

#include <array>
#include <cstdlib>

#include "comm/mpi.h"
#include "core/error.h"

namespace turnout {
namespace {

void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw std::runtime_error(
      fmt::format("MPI failed ({}); another rank may have died or lost its network", text.data()));
}

// A view as a count of some type. MPI then packs a strided one as it goes, with no copy of ours.
class WireType {
 public:
  explicit WireType(const Tensor& data) : count_(static_cast<int>(data.bytes())) {
    if (data.is_contiguous()) return;
    const Index element = size_of(data.dtype());
    count_ = static_cast<int>(data.size(data.rank() - 1) * element);
    for (int axis = data.rank() - 2; axis >= 0; --axis) {
      MPI_Datatype outer{};
      check_mpi(MPI_Type_create_hvector(static_cast<int>(data.size(axis)), count_,
                                        data.stride(axis) * element, type_, &outer));
      release();
      type_ = outer;
      count_ = 1;
    }
    check_mpi(MPI_Type_commit(&type_));
  }
  WireType(const WireType&) = delete;
  WireType& operator=(const WireType&) = delete;
  ~WireType() { release(); }  // Transfers that use it keep it alive.

  int count() const { return count_; }
  MPI_Datatype type() const { return type_; }

 private:
  void release() {
    if (type_ != MPI_BYTE) MPI_Type_free(&type_);
  }

  int count_;
  MPI_Datatype type_ = MPI_BYTE;
};

struct MpiTransfer final : Transfer {
  bool is_done() override {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  }

  MPI_Request request = MPI_REQUEST_NULL;
};

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &world_));
    MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(world_, &rank_);
    MPI_Comm_size(world_, &ranks_);
  }

  Index rank() const override { return rank_; }
  Index ranks() const override { return ranks_; }

  std::unique_ptr<Transfer> send(Index peer, int tag, const Tensor& data) override {
    return begin(MPI_Isend, peer, tag, data);
  }

  std::unique_ptr<Transfer> receive(Index peer, int tag, const Tensor& data) override {
    return begin(MPI_Irecv, peer, tag, data);
  }

  void progress() override {
    constexpr int kUnusedTag = 32767;
    int found = 0;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, kUnusedTag, world_, &found, MPI_STATUS_IGNORE));
  }

 private:
  template <class Call>
  std::unique_ptr<Transfer> begin(Call call, Index peer, int tag, const Tensor& data) {
    const WireType wire(data);
    auto transfer = std::make_unique<MpiTransfer>();
    check_mpi(call(data.data(), wire.count(), wire.type(), static_cast<int>(peer), tag, world_,
                   &transfer->request));
    return transfer;
  }

  MPI_Comm world_{};
  int rank_ = 0, ranks_ = 0;
};

MpiTransport* opened = nullptr;  // Never destroyed, so that it is still there at exit.

// Finalising waits for all ranks, which is only safe if they are still in step.
void finish_mpi() {
  abort_if_abandoned(EXIT_FAILURE);
  int finished = 0;
  MPI_Finalized(&finished);
  if (finished == 0) MPI_Finalize();
}

}  // namespace

std::string mpi_library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string all = text.data();
  return all.substr(0, all.find_first_of(",\n"));
}

Transport* open_mpi() {
  if (opened != nullptr) return opened;
  int started = 0;
  int level = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level));
    std::atexit(finish_mpi);
  }
  MPI_Query_thread(&level);
  require(level >= MPI_THREAD_SERIALIZED,
          "MPI was started without MPI_THREAD_SERIALIZED, which turnout's progress thread needs; "
          "ask for it in MPI_Init_thread, or use an MPI that was built with threads");
  opened = new MpiTransport;
  return opened;
}

void abort_if_abandoned(int status) {
  if (opened != nullptr && opened->is_abandoned) MPI_Abort(MPI_COMM_WORLD, status);
}

}  // namespace turnout
