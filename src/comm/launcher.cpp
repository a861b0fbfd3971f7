#include "comm/launcher.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "core/error.h"

namespace turnout {
namespace {

// The innermost launcher comes first: within a SLURM job, mpirun's tasks also inherit SLURM's
// variables.
constexpr std::array<std::pair<const char*, const char*>, 6> kCountAndRank{
    {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
     {"MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"},
     {"PMI_SIZE", "PMI_RANK"},
     {kTorchCount.data(), "RANK"},
     {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"},
     {"SLURM_NTASKS", "SLURM_PROCID"}}};

std::optional<Index> number_in(const char* variable) {
  const char* value = std::getenv(variable);
  const std::string_view text = value != nullptr ? value : "";
  Index number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  return parsed.ec == std::errc() ? std::optional(number) : std::nullopt;
}

}  // namespace

std::optional<Launch> find_launch() {
  for (const auto& [count_name, rank_name] : kCountAndRank) {
    const auto tasks = number_in(count_name);
    const auto rank = number_in(rank_name);
    if (!tasks || !rank) continue;
    // Containers often export a WORLD_SIZE of 1, which says nothing of the launcher.
    if (*tasks <= 1 && count_name == kTorchCount) continue;
    if (*tasks <= 1) break;
    return Launch{count_name, *tasks, *rank, count_name == kCountAndRank.back().first && rank == 0};
  }
  return std::nullopt;
}

void refuse_unknown_launcher() {
  const bool has_count = std::ranges::any_of(kCountAndRank, [](const auto& names) {
    return names.first != kTorchCount && number_in(names.first) && number_in(names.second);
  });
  // MPI sets such variables itself in a program that starts it alone.
  const char* job = std::getenv("PMIX_NAMESPACE");
  if (has_count || (job != nullptr && std::string_view(job).starts_with("singleton"))) return;
  for (const char* name : {"PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE"}) {
    require(!number_in(name),
            "{0} is set, but nothing says how many processes there are, so each would work alone; "
            "start turnout with mpirun or srun, or unset {0} for one process",
            name);
  }
}

}  // namespace turnout
