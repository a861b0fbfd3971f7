#include "train/agreement.h"

#include "comm/world.h"
#include "core/error.h"

namespace turnout {

Transport* join_ranks(const Settings& settings) {
  const auto timeout = [&] {
    try {
      return parse_options(settings).comm_timeout;
    } catch (const InputError&) {
      return kDefaultTimeout;
    }
  };
  return join_world(timeout());
}

void require_same_facts(Communicator& comm, const std::map<std::string, std::string>& facts) {
  if (comm.ranks() == 1) return;
  std::string text;
  for (const auto& [name, value] : facts) text += fmt::format("\n{}={}\n", name, value);
  const std::string leaders = from_every_rank(comm, comm.leads() ? text : "", "comparing ranks")[0];
  together(comm, "comparing ranks", [&] {
    for (const auto& [name, value] : facts) {
      require(
          leaders.find(fmt::format("\n{}={}\n", name, value)) != std::string::npos,
          "{} is not the same as on rank 0; start all ranks with one command, on the same files",
          name);
    }
  });
}

void require_same_settings(Communicator& comm, Options options) {
  std::map<std::string, std::string> texts{{"from", options.from}};
  for (const Setting& setting : settings_of(options)) {
    const bool may_differ = setting.name == "threads" || setting.name == "time_limit" ||
                            setting.on_resume == OnResume::compare_content;
    if (!may_differ) texts[setting.name] = setting.codec.show();
  }
  require_same_facts(comm, texts);
}

}  // namespace turnout
