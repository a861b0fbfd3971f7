#pragma once

#include <string>

#include "comm/transport.h"

// The build chooses mpi/transport.cpp or mpi/absent.cpp.

namespace turnout {

/// The library's name and version; empty in a build without MPI.
std::string mpi_library();

/// Starts MPI unless the program has, and then ends it at exit. Null in a build without MPI.
Transport* open_mpi();

/// If MPI was started and then abandoned, ends every rank with this status.
void abort_if_abandoned(int status);

}  // namespace turnout
