#include "run/scored_run.h"

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "hf/hub.h"
#include "run/run_folder.h"
#include "settings/resolve.h"

namespace turnout {
namespace {

std::optional<RunRecord> record_in(const Path& folder) {
  if (!std::filesystem::exists(folder / RunRecord::kFile)) return std::nullopt;
  return RunRecord::read(folder / RunRecord::kFile);
}

Options recorded(const RunRecord& record, std::initializer_list<const char*> names) {
  Settings taken;
  for (const char* name : names) {
    if (record.values.contains(name)) taken.emplace(name, record.values.at(name));
  }
  return parse_options(taken, std::string(RunRecord::kFile) + ": ");
}

bool is_same_place(const std::string& first, const std::string& second) {
  std::error_code absent;
  return first == second || std::filesystem::equivalent(first, second, absent);
}

// However they are spelt or ordered. If so, they become the run's own, whose order decides its
// split.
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
void take_split_of(const RunRecord& record, Options& options) {
  const Options run = recorded(record, {"seq_len", "max_len", "val_fraction", "data_weights"});
  require(run.val_fraction > 0 || record.fingerprints.contains("val_data"),
          "the run in {0} held nothing out of its data; name other data, or score what it trained "
          "on with 'turnout eval {0} --data ...'",
          options.out);
  const auto require_same = [&](const char* name, auto& given, auto own) {
    require(given == kUnset || given == own,
            "{} is {}, but the run in {} held its data out with {}; leave it out", name, given,
            options.out, own);
    given = own;
  };
  require_same("val_fraction", options.val_fraction, run.val_fraction);
  if (run.val_fraction > 0) require_same("seq_len", options.seq_len, run.seq_len);
  if (options.max_len == kUnset || run.val_fraction > 0) options.max_len = run.max_len;
  options.data_weights = run.data_weights;
  options.circumstances.rules = record.rules;
}

}  // namespace

ScoringTarget find_scoring_target(const Settings& settings, Options& options) {
  const std::string key = options.start_setting(), named = options.start();
  const bool names_weights =
      settings.contains(key) && (std::filesystem::is_directory(named) || is_hub_id(named));
  if (options.out.empty() &&
      (options.data.empty() || (names_weights && !is_training_command(settings)))) {
    return {.path = named, .splits_data = options.val_data.empty() && options.val_fraction > 0};
  }
  if (options.out.empty()) default_out(options);
  std::optional<RunRecord> record = record_in(options.out);
  require(record.has_value(),
          "out: there is no run in {}; give a run's folder as out, or score a model with 'turnout "
          "eval MODEL --data ...'",
          options.out);
  const std::string start = record->values[key];
  require(!settings.contains(key) || is_same_place(start, named),
          "out: the run in {0} did not begin from {1}; leave out {2} to score that run, or score "
          "the model with 'turnout eval {1} --data ...'",
          options.out, named, key);

  const bool has_own_validation = take_if_recorded(*record, "val_data", options.val_data);
  const bool has_own_data = take_if_recorded(*record, "data", options.data);
  if (!has_own_data && !options.data.empty() && has_own_validation) options.val_data.clear();
  if (!has_own_data || !options.val_data.empty()) return {options.out};
  require(has_own_validation, "the run in {} validated on val_data, which is not set; give it",
          options.out);
  take_split_of(*record, options);
  return {options.out, record, true};
}

void take_settings_of_run(const Path& folder, Options& options) {
  const Path exact = (std::filesystem::absolute(folder) / "").lexically_normal().parent_path();
  auto record = record_in(exact);
  const bool is_result =
      exact.filename() == result_name(false) || exact.filename() == result_name(true);
  if (!record && is_result) record = record_in(exact.parent_path());
  if (!record) return;
  const Options run = recorded(*record, {"seq_len", "microbatch", "chat_date", "columns"});
  if (options.columns.empty() && take_if_recorded(*record, "data", options.data))
    options.columns = run.columns;
  if (options.seq_len == kUnset) options.seq_len = run.seq_len;
  if (options.microbatch == kUnset && options.seq_len == run.seq_len)
    options.microbatch = run.microbatch;
  if (options.chat_date.empty()) options.chat_date = run.chat_date;
}

}  // namespace turnout
