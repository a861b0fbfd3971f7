#include "run/run_record.h"

#include "io/atomic.h"
#include "io/fingerprint.h"
#include "io/format_version.h"
#include "planner/layout_flags.h"

namespace turnout {
namespace {

constexpr int kRecordVersion = 2;

std::string value_or(const std::map<std::string, std::string>& map, const std::string& key,
                     const std::string& fallback = "none") {
  return map.contains(key) ? map.at(key) : fallback;
}

std::set<std::string> names_in(const Settings& settings) {
  std::set<std::string> names;
  for (const auto& [name, value] : settings) names.insert(canonical_name(name));
  return names;
}

// A run from before a setting existed behaved as its default does, in one process on the CPU.
std::map<std::string, std::string> values_before_settings_existed() {
  std::map<std::string, std::string> values = layout_settings({});
  values["device"] = "cpu";
  values.merge(recorded_values({}));
  values.erase("model");  // A run that began `from` another has none.
  return values;
}

[[noreturn]] void refuse_other_run(const Path& out, const std::string& difference) {
  refuse("out: {} holds a different run: {}; restore that to resume, or choose another out",
         out.string(), difference);
}

}  // namespace

RunRecord RunRecord::describe(const Settings& given, std::map<std::string, std::string> values) {
  RunRecord record;
  record.given = names_in(given);
  record.values = std::move(values);
  return record;
}

RunRecord RunRecord::read(const Path& file) {
  const Json stored = read_json_object(file);
  check_format_version(stored, kRecordVersion, file);
  RunRecord record;
  try {
    stored.at("settings").get_to(record.values);
    stored.at("given").get_to(record.given);
    stored.at("fingerprints").get_to(record.fingerprints);
    stored.at("began_trained").get_to(record.began_trained);
    const Json rules = stored[kFormatVersionKey] == 1 ? Json(1) : stored.at("rules");
    require(is_integer_within(rules, 1, kLatestDataVersion),
            "{}: its rules are damaged; restore it, or start a new run with 'from'", file.string());
    record.rules = rules;
    // In version 1, seq_len also cut the chats.
    if (record.values.contains("seq_len"))
      record.values.emplace("max_len", record.values["seq_len"]);
    for (const Json& change : stored.at("changes")) {
      require(is_integer_within(change.at("after_step"), 0, Index{1} << 62),
              "{}: its after_step is damaged; restore it, or start a new run with 'from'",
              file.string());
      record.changes.push_back(
          {change.at("after_step"), change.at("setting"), change.at("from"), change.at("to")});
    }
  } catch (const Json::exception& error) {
    refuse("{}: it is damaged ({}); restore it, or start a new run with 'from'", file.string(),
           error.what());
  }
  return record;
}

void RunRecord::write(const Path& file) const {
  Json history = Json::array();
  for (const auto& [step, setting, from, to] : changes) {
    history.push_back({{"after_step", step}, {"setting", setting}, {"from", from}, {"to", to}});
  }
  replace_file(file, format_json({{kFormatVersionKey, kRecordVersion},
                                  {"settings", values},
                                  {"given", given},
                                  {"rules", rules},
                                  {"fingerprints", fingerprints},
                                  {"began_trained", began_trained},
                                  {"changes", history}}));
}

Settings RunRecord::with_its_defaults(Settings settings) const {
  std::set<std::string> decided = names_in(settings);
  if (decided.contains("epochs") || given.contains("epochs")) decided.insert("steps");
  if (decided.contains("from")) decided.insert("model");
  GivenSettings unused;
  for (const Setting& setting : settings_table(unused)) {
    if (setting.on_resume == OnResume::log_and_resolve) decided.insert(setting.name);
  }
  for (const auto& [name, value] : values) {
    if (!given.contains(name) && !decided.contains(name)) settings.emplace(name, value);
  }
  return settings;
}

Settings RunRecord::with_its_layout(Settings settings) const {
  const auto changes_layout = [&](const auto& setting) {
    const auto& [name, value] = setting;
    return (name.starts_with("mesh.") || name.starts_with("pipeline.")) &&
           value != value_or(values, name, "1");
  };
  if (std::ranges::any_of(settings, changes_layout)) return settings;
  for (const char* name : {"pipeline.layers", "dispatcher"}) {
    if (values.contains(name) && !settings.contains(name)) settings.emplace(name, values.at(name));
  }
  return settings;
}

// A run from before a setting existed had one rank on that axis.
LayoutChoice RunRecord::layout() const {
  Settings settings;
  for (const auto& [name, plainest] : layout_settings({}))
    settings.emplace(name, value_or(values, name, plainest));
  const GivenSettings parsed = parse_settings(settings, std::string(kFile) + ": ");
  const ParallelConfig& parallel = parsed.parallel;
  return {.mesh = parallel.least_mesh(),
          .context = parallel.context.value(),
          .chunks = parallel.chunks.value(),
          .microbatch = parsed.microbatch.value(),
          .zero_bubble = parallel.schedule == PipelineSchedule::zero_bubble,
          .expert_copies = parallel.expert_copies.value(),
          .expert_copy_cost = parallel.expert_copy_cost};
}

void RunRecord::set_layout(const LayoutChoice& choice) {
  for (const auto& [name, value] : layout_settings(choice)) values[name] = value;
}

std::optional<DeviceSetting> RunRecord::device() const {
  return DeviceSetting::parse(value_or(values, "device", "cpu"));
}

void RunRecord::require_same(const RunRecord& earlier, const std::string& name,
                             const Path& out) const {
  if (!given.contains(name) && !earlier.given.contains(name)) return;
  const std::string now = value_or(values, name), before = value_or(earlier.values, name);
  if (before != now) refuse_other_run(out, fmt::format("its {} is {}, not {}", name, before, now));
}

std::vector<RunRecord::Change> RunRecord::continue_from(const RunRecord& earlier, Index step,
                                                        const Path& out) {
  std::vector<Change> fresh;
  const std::map<std::string, std::string> implied = values_before_settings_existed();
  GivenSettings unused;
  for (const Setting& setting : settings_table(unused)) {
    if (setting.on_resume == OnResume::ignore) continue;
    const std::string& name = setting.name;
    const std::string now = value_or(values, name);
    // Earlier releases left a value of -1, which Tutel's capacity factor can be, out of the record.
    const bool was_dropped = now == "-1" && earlier.given.contains(name) == given.contains(name);
    const std::string before =
        value_or(earlier.values, name, was_dropped ? now : value_or(implied, name));
    const bool is_content = setting.on_resume == OnResume::compare_content;
    const bool differs = is_content ? !matches_fingerprint(value_or(earlier.fingerprints, name),
                                                           value_or(fingerprints, name))
                                    : before != now;
    if (differs && (is_content || setting.on_resume == OnResume::refuse)) {
      refuse_other_run(out, before == now ? fmt::format("what {} ({}) holds has changed", name, now)
                                          : fmt::format("its {} is {}, not {}", name, before, now));
    }
    const bool is_over = std::to_string(step) == value_or(values, "steps");
    const bool needs_steps =
        name.starts_with("optimizer.") || (name == "microbatch" && given.contains(name));
    require(
        !is_over || before == now || !needs_steps,
        "out: the run in {} is finished, and its {} was {}, not {}; choose another out, or give "
        "it more steps",
        out.string(), name, before, now);
    if (before != now) fresh.push_back({step, name, before, now});
  }
  changes = earlier.changes;
  changes.insert(changes.end(), fresh.begin(), fresh.end());
  return fresh;
}

}  // namespace turnout
