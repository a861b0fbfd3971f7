#include "run/replace_folder.h"
#include "io/atomic.h"

namespace turnout {

void replace_folder(Communicator& comm, const Path& path, FunctionRef<void(const Path&)> fill) {
  const FolderReplacement replacement(path);
  on_rank0(comm, "saving", [&] { replacement.begin(); });
  try {
    fill(replacement.staging());
    on_rank0(comm, "saving", [&] { replacement.seal(); });
  } catch (...) {
    if (comm.is_rank0()) replacement.abandon();
    throw;
  }
  on_rank0(comm, "saving", [&] { replacement.commit(); });
}

}  // namespace turnout
