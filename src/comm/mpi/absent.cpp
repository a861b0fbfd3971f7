#include "comm/mpi.h"

namespace turnout {

std::string mpi_library() { return ""; }
Transport* open_mpi() { return nullptr; }
void abort_if_abandoned(int /*status*/) {}

}  // namespace turnout
