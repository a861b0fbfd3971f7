#include "core/cgroups.h"

#include <algorithm>
#include <fstream>
#include <string>

namespace turnout {
namespace {

// A file that sets no limit holds "max" or -1, or is absent.
void lower_to_limits_in(const std::filesystem::path& folder, CgroupLimits& limits) {
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    if (Index bytes = 0; std::ifstream(folder / name) >> bytes && bytes > 0)
      limits.memory_bytes = std::min(limits.memory_bytes, bytes);
  }
  Index quota = 0, period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) limits.cores = std::min(limits.cores, ceil_div(quota, period));
}

}  // namespace

// Each line is ID:CONTROLLERS:/PATH. Version 1 mounts each list of controllers under its own name,
// and in version 2 the list is empty.
CgroupLimits CgroupLimits::read(const std::filesystem::path& root) {
  CgroupLimits limits;
  std::ifstream table(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(table, id, ':') &&
                                          std::getline(table, controllers, ':') &&
                                          std::getline(table, path);) {
    std::filesystem::path folder = root / "sys/fs/cgroup" / controllers;
    lower_to_limits_in(folder, limits);
    for (const auto& part : std::filesystem::path(path).relative_path())
      lower_to_limits_in(folder /= part, limits);
  }
  return limits;
}

}  // namespace turnout
