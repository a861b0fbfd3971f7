#pragma once

#include "comm/collectives.h"

// The processes that were started together with this one.

namespace turnout {

/// Null for a process that was started alone, which never starts MPI. Refuses if a launcher
/// started several that cannot reach each other, and ends the process if they have not all come
/// within `timeout` seconds.
Transport* join_world(double timeout = kDefaultTimeout);

/// Within a handler, before `join_world`: joins the others only to share the error, which their
/// `join_world` then throws. Not every launcher ends the rest when one process exits.
[[noreturn]] void rethrow_on_every_rank();

/// Returns work(comm). An error that not all ranks are known to share abandons the transport.
template <class Work>
auto on_ranks(Transport* transport, const Work& work) {
  Communicator comm(transport);
  try {
    return work(comm);
  } catch (...) {
    if (!is_shared_failure(comm)) comm.abandon();
    throw;
  }
}

/// Whether the ranks have joined and are in step, so that an error being handled is every rank's.
bool is_world_in_step();

}  // namespace turnout
