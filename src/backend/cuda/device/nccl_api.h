#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <climits>

#include "backend/cuda/device/shared_library.h"

// What we use of NCCL's binary interface. The toolkit has no nccl.h, so a build cannot count on it.
// tests/cuda_build compares these with the real header.

namespace turnout::cuda::device {

struct Nccl {
  enum Result : int { kSuccess = 0, kInProgress = 7 };
  enum Type : int { kBytes = 0 };
  using Id = std::array<char, 128>;
  struct Communicator;

  // Earlier versions keep a non-blocking group's job in the caller's thread-local storage, and we
  // close communicators on other threads.
  static constexpr int kOldestVersion = 22700;

  /// ncclConfig_t as version 2.17 had it. Later versions take the defaults for what they have
  /// added.
  struct Config {
    std::size_t size = sizeof(Config);
    unsigned magic = 0xcafebeef, version = 21700;
    int blocking, cluster_size, fewest_blocks = INT_MIN, most_blocks;  // INT_MIN is the default.
    const char* network = nullptr;
  };

  SharedLibrary library{"libnccl.so.2", {"nvidia/nccl/lib"}};

#define TURNOUT_NCCL_CALL(member, name, ...) \
  std::add_pointer_t<__VA_ARGS__> member = library.find<__VA_ARGS__>(#name)
  TURNOUT_NCCL_CALL(version, ncclGetVersion, Result(int*));
  TURNOUT_NCCL_CALL(result_text, ncclGetErrorString, const char*(Result));
  TURNOUT_NCCL_CALL(last_warning, ncclGetLastError, const char*(Communicator*));
  TURNOUT_NCCL_CALL(new_id, ncclGetUniqueId, Result(Id*));
  TURNOUT_NCCL_CALL(join, ncclCommInitRankConfig, Result(Communicator**, int, Id, int, Config*));
  TURNOUT_NCCL_CALL(state, ncclCommGetAsyncError, Result(Communicator*, Result*));
  TURNOUT_NCCL_CALL(start_group, ncclGroupStart, Result());
  TURNOUT_NCCL_CALL(end_group, ncclGroupEnd, Result());
  TURNOUT_NCCL_CALL(send, ncclSend,
                    Result(const void*, std::size_t, Type, int, Communicator*, cudaStream_t));
  TURNOUT_NCCL_CALL(receive, ncclRecv,
                    Result(void*, std::size_t, Type, int, Communicator*, cudaStream_t));
  TURNOUT_NCCL_CALL(abort, ncclCommAbort, Result(Communicator*));
  TURNOUT_NCCL_CALL(destroy, ncclCommDestroy, Result(Communicator*));
#undef TURNOUT_NCCL_CALL
};

}  // namespace turnout::cuda::device
