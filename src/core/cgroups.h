#pragma once

#include <filesystem>
#include <limits>

#include "core/integers.h"

namespace turnout {

/// The lowest limits of this process's cgroups and of those above them, in version 1 or 2.
struct CgroupLimits {
  Index cores = std::numeric_limits<Index>::max();
  Index memory_bytes = std::numeric_limits<Index>::max();

  /// Reads proc/ and sys/ under `root`, which tests replace.
  static CgroupLimits read(const std::filesystem::path& root = "/");
};

}  // namespace turnout
