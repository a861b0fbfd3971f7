#include "comm/mpi/calls.h"

#include <mpi.h>

#include <chrono>
#include <cstring>
#include <thread>

namespace turnout {
namespace {

MPI_Comm world = MPI_COMM_NULL;
bool started_here = false;

void set_first_clause(MpiCalls::Text& text, const char* all) {
  text = {};
  std::size_t length = 0;
  for (const char* at = all; at < all + std::strcspn(all, ",\n"); ++at) {
    // MPICH aligns its fields with runs of spaces and tabs.
    const bool is_space = *at == ' ' || *at == '\t';
    if (is_space && (length == 0 || text[length - 1] == ' ')) continue;
    if (length + 1 < text.size()) text[length++] = is_space ? ' ' : *at;
  }
}

void describe_library(MpiCalls::Text& text) {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> all{};
  int length = 0;
  MPI_Get_library_version(all.data(), &length);
  set_first_clause(text, all.data());
}

void describe_error(int code, MpiCalls::Text& text) {
  std::array<char, MPI_MAX_ERROR_STRING> all{};
  int length = 0;
  MPI_Error_string(code, all.data(), &length);
  set_first_clause(text, all.data());
}

int open_world(int& rank, int& ranks) {
  int is_started = 0;
  int level = 0;
  MPI_Initialized(&is_started);
  if (is_started == 0) {
    if (const int error = MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level))
      return error;
    started_here = true;
  }
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_SERIALIZED) return MpiCalls::kNoThreads;
  if (const int error = MPI_Comm_dup(MPI_COMM_WORLD, &world)) return error;
  MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
  MPI_Comm_rank(world, &rank);
  return MPI_Comm_size(world, &ranks);
}

bool close_world(double seconds) {
  int is_finished = 0;
  MPI_Finalized(&is_finished);
  if (!started_here || is_finished != 0) return true;
  MPI_Request barrier{};
  MPI_Ibarrier(world, &barrier);
  const double start = MPI_Wtime();
  for (int is_done = 0; MPI_Test(&barrier, &is_done, MPI_STATUS_IGNORE) == 0 && is_done == 0;) {
    if (MPI_Wtime() - start > seconds) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  MPI_Finalize();
  return true;
}

void abort_world(int status) { MPI_Abort(MPI_COMM_WORLD, status); }

// MPI packs a strided view as it goes, and keeps its type alive for as long as it is in use.
int begin(bool is_send, const WireView& view, int peer, int tag, void*& request) {
  MPI_Datatype type = MPI_BYTE;
  const bool is_strided = view.planes * view.rows > 1;
  if (is_strided) {
    MPI_Datatype plane{};
    MPI_Type_create_hvector(view.rows, view.row_bytes, view.row_stride, MPI_BYTE, &plane);
    MPI_Type_create_hvector(view.planes, 1, view.plane_stride, plane, &type);
    MPI_Type_free(&plane);
    MPI_Type_commit(&type);
  }
  const int count = is_strided ? 1 : view.row_bytes;
  auto* handle = new MPI_Request;
  request = static_cast<void*>(handle);
  const int error = is_send ? MPI_Isend(view.data, count, type, peer, tag, world, handle)
                            : MPI_Irecv(view.data, count, type, peer, tag, world, handle);
  if (is_strided) MPI_Type_free(&type);
  return error;
}

int test(void*& request) {
  auto* handle = static_cast<MPI_Request*>(request);
  int is_done = 0;
  const int error = MPI_Test(handle, &is_done, MPI_STATUS_IGNORE);
  if (is_done != 0) {
    delete handle;
    request = nullptr;
  }
  return error;
}

int progress() {
  constexpr int kUnusedTag = 32767;
  int found = 0;
  return MPI_Iprobe(MPI_ANY_SOURCE, kUnusedTag, world, &found, MPI_STATUS_IGNORE);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const MpiCalls turnout_mpi_calls_v1{
    describe_library, describe_error, open_world, close_world, abort_world, begin, test, progress};

}  // namespace turnout
