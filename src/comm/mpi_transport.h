#pragma once

#include <string>

#include "comm/transport.h"

// A build with MPI has the module of mpi/calls.h, beside the program or in its ../lib.
// TURNOUT_MPI_MODULE names one that takes its place.

namespace turnout {

/// The library's name and version; empty in a build without MPI.
std::string mpi_library();

/// Starts MPI unless the program has, and then ends it at exit. Null in a build without MPI.
Transport* open_mpi();

/// If MPI was started and then abandoned, ends every rank with this status.
void abort_if_abandoned(int status);

}  // namespace turnout
