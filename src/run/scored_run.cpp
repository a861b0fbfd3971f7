#include "run/scored_run.h"

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "hf/hub.h"
#include "run/origin.h"
#include "run/run_folder.h"
#include "settings/resolve.h"

namespace turnout {
namespace {

std::optional<RunRecord> record_in(const Path& folder) {
  if (!std::filesystem::exists(folder / RunRecord::kFile)) return std::nullopt;
  return RunRecord::read(folder / RunRecord::kFile);
}

GivenSettings recorded(const RunRecord& record, std::initializer_list<const char*> names) {
  Settings taken;
  for (const char* name : names) {
    if (record.values.contains(name)) taken.emplace(name, record.values.at(name));
  }
  return parse_settings(taken, std::string(RunRecord::kFile) + ": ");
}

bool is_same_place(const std::string& first, const std::string& second) {
  std::error_code absent;
  return first == second || std::filesystem::equivalent(first, second, absent);
}

// Whether these are the run's own paths, however they are spelt or ordered. If so, they are
// replaced by the run's, whose order decides its split.
bool take_if_recorded(const RunRecord& record, const char* name, std::vector<std::string>& paths) {
  const auto stored = record.values.find(name);
  if (stored == record.values.end()) return paths.empty();
  if (codec::paths(paths).show() == stored->second) return true;
  std::vector<std::string> own;
  for (const auto path : std::views::split(stored->second, std::string_view(", ")))
    own.emplace_back(path.begin(), path.end());
  if (!std::ranges::is_permutation(own, paths, is_same_place)) return false;
  paths = own;
  return true;
}

bool is_training_command(const Settings& settings) {
  return std::ranges::any_of(settings, [](const auto& setting) {
    return implies_training(canonical_name(setting.first));
  });
}

// Any other split than the run's would score what it trained on.
void take_split_of(const RunRecord& record, GivenSettings& given) {
  const GivenSettings run =
      recorded(record, {"seq_len", "max_len", "val_fraction", "data_weights"});
  require(run.val_fraction > 0 || record.fingerprints.contains("val_data"),
          "the run in {0} held nothing out of its data; name other data, or score what it trained "
          "on with 'turnout eval {0} --data ...'",
          given.out);
  const auto take = [&](const char* name, auto& setting, const auto& own) {
    require(!setting || setting == own,
            "{} is {}, but the run in {} held its data out with {}; leave it out", name,
            setting.value_or(0), given.out, own.value_or(0));
    setting = own;
  };
  take("val_fraction", given.val_fraction, run.val_fraction);
  if (run.val_fraction > 0) take("seq_len", given.seq_len, run.seq_len);
  if (!given.max_len || run.val_fraction > 0) given.max_len = run.max_len;
  given.data.weights = run.data.weights;
}

}  // namespace

ScoringTarget find_scoring_target(const Settings& names, GivenSettings given) {
  const std::string key = given.start_setting(), named = given.start();
  const bool names_weights =
      names.contains(key) && (std::filesystem::is_directory(named) || is_hub_id(named));
  if (given.out.empty() &&
      (given.data.training.empty() || (names_weights && !is_training_command(names)))) {
    if (names_weights) require_no_random_start(given);
    return {.path = named,
            .settings = given,
            .splits_data = given.data.validation.empty() && given.val_fraction > 0};
  }
  if (given.out.empty()) given.out = run_folder_of(given);
  std::optional<RunRecord> record = record_in(given.out);
  require(record.has_value(),
          "out: there is no run in {}; give a run's folder as out, or score a model with 'turnout "
          "eval MODEL --data ...'",
          given.out);
  const std::string start = record->values[key];
  require(!names.contains(key) || is_same_place(start, named),
          "out: the run in {0} did not begin from {1}; leave out {2} to score that run, or score "
          "the model with 'turnout eval {1} --data ...'",
          given.out, named, key);

  const bool has_own_validation = take_if_recorded(*record, "val_data", given.data.validation);
  const bool has_own_data = take_if_recorded(*record, "data", given.data.training);
  if (!has_own_data && !given.data.training.empty() && has_own_validation)
    given.data.validation.clear();
  if (!has_own_data || !given.data.validation.empty()) return {given.out, given};
  require(has_own_validation, "the run in {} validated on val_data, which is not set; give it",
          given.out);
  take_split_of(*record, given);
  return {given.out, given, true, record};
}

std::optional<SourceRun> run_that_left(const Path& folder) {
  const Path exact = exact_folder(folder);
  if (const auto record = record_in(exact)) return SourceRun{exact, *record};
  if (std::ranges::count(kResultNames, exact.filename().string()) == 0) return std::nullopt;
  const auto record = record_in(exact.parent_path());
  return record ? std::optional(SourceRun{exact.parent_path(), *record}) : std::nullopt;
}

GivenSettings with_settings_of_run(const Path& folder, GivenSettings given) {
  const auto source = run_that_left(folder);
  if (!source) return given;
  const GivenSettings run = recorded(source->record, {"seq_len", "microbatch", "chat_date",
                                                      "columns", "quantize", "freeze", "dpo.beta"});
  if (given.data.columns.empty() && take_if_recorded(source->record, "data", given.data.training))
    given.data.columns = run.data.columns;
  if (!given.seq_len) given.seq_len = run.seq_len;
  if (!given.microbatch && given.seq_len == run.seq_len) given.microbatch = run.microbatch;
  if (!given.quantize) std::tie(given.quantize, given.freeze) = std::pair(run.quantize, run.freeze);
  if (given.chat_date.empty()) given.chat_date = run.chat_date;
  if (!given.dpo_beta) given.dpo_beta = run.dpo_beta;
  return given;
}

}  // namespace turnout
