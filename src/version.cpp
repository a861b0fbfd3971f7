#include "turnout/turnout.h"

namespace turnout {

std::string_view version() { return TURNOUT_VERSION; }

}  // namespace turnout
