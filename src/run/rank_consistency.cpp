#include "run/rank_consistency.h"

#include "comm/host_share.h"
#include "comm/thread_ranks.h"
#include "comm/world.h"
#include "core/error.h"
#include "core/numa.h"
#include "planner/devices.h"
#include "settings/table.h"

namespace turnout {

void on_run_ranks(const Settings& settings, Purpose purpose,
                  FunctionRef<void(Communicator&)> work) {
  // Bad settings are refused later, by all the ranks together.
  GivenSettings given;
  try {
    given = parse_settings(settings);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
  }
  Transport* world = join_world(given.comm_timeout);
  const Index threads =
      world != nullptr ? 1 : local_ranks(given.parallel, given.hardware.device, purpose);
  const auto on_own_cores = [&](Communicator& comm) {
    comm.set_timeout(given.comm_timeout);
    const CpuBinding binding(cpus_of_rank(comm));
    work(comm);
  };
  if (threads == 1) return on_ranks(world, on_own_cores);
  run_on_threads(threads, [&](Transport& transport) { on_ranks(&transport, on_own_cores); });
}

void require_same_facts(Communicator& comm, const std::map<std::string, std::string>& facts) {
  if (comm.ranks() == 1) return;
  std::string text;
  for (const auto& [name, value] : facts) text += fmt::format("\n{}={}\n", name, value);
  const std::string of_rank0 = text_of_rank0(comm, text, "comparing ranks");
  collectively(comm, "comparing ranks", [&] {
    for (const auto& [name, value] : facts) {
      require(
          of_rank0.find(fmt::format("\n{}={}\n", name, value)) != std::string::npos,
          "{} is not the same as on rank 0; start all ranks with one command, on the same files",
          name);
    }
  });
}

void require_same_settings(Communicator& comm, GivenSettings given) {
  given.hardware.device.index.reset();
  std::map<std::string, std::string> texts{{"from", given.from}};
  for (const Setting& setting : settings_table(given)) {
    const bool may_differ = setting.name == "threads" || setting.name == "time_limit" ||
                            setting.on_resume == OnResume::compare_content;
    if (!may_differ) texts[setting.name] = setting.codec.show();
  }
  require_same_facts(comm, texts);
}

}  // namespace turnout
